"""A target's weight files, known from their headers, and what identifies them."""

import hashlib
import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from foredraft.nn.weights import Stored, open_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# The fingerprint reads this much of a checkpoint. Drafters store their target's fingerprint, so a
# change to either number would make them refuse it.
_MAX_SAMPLED_MATRICES = 15
_SAMPLED_ROWS = 64


class Checkpoint:
    """The tensors of a target and of its LoRA adapter. Making one reads none of them."""

    def __init__(
        self, stored: dict[str, Stored], adapter: Path | None, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` stands for the weights' where they have none, as quantised blocks do not."""
        self.stored = stored
        self._adapter_tensors = open_file(adapter / ADAPTER_WEIGHTS) if adapter else []
        self.dtype = dtype or _dtype_of_largest(self.stored.values())

    def fingerprint(self) -> str:
        """A hash of the signs of a sample of the weights.

        Signs survive a change of precision, while fine-tuning flips some.
        """
        digest = hashlib.sha256()
        for tensor in _sample(self.stored.values()) + _sample(self._adapter_tensors):
            # Of a stack of matrices, such as a layer's experts, the first is read.
            count = _SAMPLED_ROWS if len(tensor.shape) == 2 else 1
            values = tensor.read(slice(count))
            is_quantised = tensor.dtype is None
            bits = values.contiguous().view(torch.uint8) if is_quantised else values.signbit()
            digest.update(bits.numpy().tobytes())
        return digest.hexdigest()[:16]


def _dtype_of_largest(tensors: Iterable[Stored]) -> torch.dtype:
    """The dtype of the largest tensor that is not quantised, or fp32 if there is none."""
    floats = [tensor for tensor in tensors if tensor.dtype is not None]
    largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
    if largest is None or largest.dtype is None:
        return torch.float32
    return largest.dtype


def _sample(tensors: Iterable[Stored]) -> list[Stored]:
    """A few of the layers' matrices, evenly spaced by name.

    The embedding and head are left out, since a tied head may not be saved.
    """
    in_layers = [tensor for tensor in tensors if re.search(r"\.\d+\.", tensor.name)]
    matrices = [tensor for tensor in in_layers if len(tensor.shape) > 1]
    matrices.sort(key=lambda tensor: tensor.name)
    stride = len(matrices) // _MAX_SAMPLED_MATRICES + 1
    return matrices[::stride]
