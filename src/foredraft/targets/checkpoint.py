"""A target's weight files, known from their headers, and what identifies them."""

import hashlib
import math
import re
from pathlib import Path

import torch

from foredraft.nn.weights import Stored, open_file, open_weights

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Checkpoint:
    def __init__(self, name: str, adapter: Path | None) -> None:
        self.stored = open_weights(name, "target")
        self._adapter = open_file(adapter / ADAPTER_WEIGHTS) if adapter else []
        floats = [tensor for tensor in self.stored.values() if tensor.dtype]
        largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
        self.dtype = (largest and largest.dtype) or torch.float32

    def fingerprint(self) -> str:
        """Signs survive a change of precision, while fine-tuning flips some."""
        signs = hashlib.sha256()
        for tensor in _sample(list(self.stored.values())) + _sample(self._adapter):
            rows = tensor.read(slice(64 if len(tensor.shape) == 2 else 1))
            bits = rows.signbit() if tensor.dtype else rows.contiguous().view(torch.uint8)
            signs.update(bits.numpy().tobytes())
        return signs.hexdigest()[:16]


def _sample(tensors: list[Stored]) -> list[Stored]:
    """A few of the layers' matrices. The ends are left out, since a tied head may not be saved."""
    matrices = [t for t in tensors if len(t.shape) > 1 and re.search(r"\.\d+\.", t.name)]
    matrices.sort(key=lambda tensor: tensor.name)
    return matrices[:: len(matrices) // 15 + 1]
