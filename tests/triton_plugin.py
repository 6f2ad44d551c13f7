"""A pytest plugin that runs the Triton kernels with no GPU, in Triton's interpreter.

TRITON_INTERPRET would do that for the whole process, which then could not compile a kernel.
The interpreter's bf16 is wrong, so tests on a CPU use fp32 and fp16.
"""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch


def interpret(kernel, grid, **arguments):
    """What `launcher.launch` does on a GPU, for tensors on the CPU."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def fused_multiply_add(_, x, y, z):
        """The interpreter's own rounds twice. fp64 holds a product of two fp32 exactly."""
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    standard_library = interpreter._patch_lang(tl.sum.fn)
    try:
        with (
            mock.patch.object(JITFunction, "__call__", call),
            mock.patch.object(interpreter.InterpreterBuilder, "create_fma", fused_multiply_add),
            np.errstate(all="ignore"),  # a GPU overflows in silence
        ):
            _interpreted(kernel.fn)[grid](**arguments)
    finally:
        standard_library.restore()


@cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@pytest.fixture
def triton_on(monkeypatch):
    """Makes the Triton kernels for a device and a dtype. On the CPU they are interpreted."""
    pytest.importorskip("triton")
    from foredraft.kernels.gpu import launcher
    from foredraft.kernels.gpu.ops import GpuKernels

    made = []

    def make(device, dtype=torch.float32):
        if torch.device(device).type == "cpu":
            monkeypatch.setattr(launcher, "launch", interpret)
        made.append(GpuKernels(torch.empty(0, device=device).device, dtype))
        return made[-1]

    torch.manual_seed(0)
    yield make
    assert not any(kernels._failed_ops for kernels in made), "PyTorch's ops stood in for a kernel"
