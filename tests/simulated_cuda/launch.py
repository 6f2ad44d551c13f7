"""Running a kernel that is no torch op, such as one in Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from simulated_cuda import graphs
from simulated_cuda.arguments import map_tensors, tensors_in
from simulated_cuda.rules import refuse_host_tensors
from simulated_cuda.tensor import backing_of


def run_on_device(function: Callable[..., Any], /, **arguments: Any) -> None:
    """Launches `function` as a kernel, which may write to any tensor among its arguments.

    Those must be on the device, and it gets them as CPU tensors. No dispatch mode sees what it
    does. A graph that captures the launch calls it again at each replay, with the same arguments.
    """

    def kernel(**backings: Any) -> None:
        # Inference mode lets it write to any tensor, as a real kernel can.
        with _disable_current_modes(), torch.inference_mode():
            function(**backings)

    refuse_host_tensors(function, tensors_in(arguments))
    backings = map_tensors(backing_of, arguments)
    if graphs.is_capturing():
        graphs.record(kernel, (), backings, written=tensors_in(backings))
    else:
        kernel(**backings)
