"""Which kernels foredraft gets on the simulated device.

Triton's interpreter takes seconds for a step. So only a test that takes the `triton_on` fixture
gets the Triton kernels, and all others get PyTorch's ops. Training gets dense masks, since only
Inductor can compile FlexAttention.
"""

from functools import partial

from triton_plugin import interpret

from foredraft.kernels import choose
from foredraft.kernels.gpu import launcher
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.attention import flex
from simulated_cuda.launch import run_on_device


def replace_compiled_kernels() -> None:
    def launch(kernel, grid, **arguments):
        run_on_device(partial(interpret, kernel, grid), **arguments)

    launcher.launch = launch
    choose._gpu_kernels = Kernels
    flex._DEVICE_TYPE = None
