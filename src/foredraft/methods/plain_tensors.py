"""A base for modules with weights that belong to no `Linear` and no `RMSNorm`."""

from collections.abc import Mapping

from torch import Tensor, nn

from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign


class PlainTensors(Foreign):
    """A module whose own tensors are saved under their bare names, and are never packed.

    In decoding they keep the checkpoint's precision, so the code that reads one converts it.
    """

    layer: nn.ParameterDict

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.layer = nn.ParameterDict(tensors)

    def install(self, kernels: Kernels, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            own_copy = tensor.to(kernels.device, copy=True)  # it may be a view of a mapped file
            self.layer[name] = nn.Parameter(own_copy, requires_grad=False)
