"""The Triton kernels. Only `choose_kernels` imports them, so a CPU install needs no Triton."""
