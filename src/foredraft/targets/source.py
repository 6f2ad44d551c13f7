"""Opening a target in stages, so that mistakes are caught before the slow ones."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from foredraft.core.files import locate
from foredraft.core.options import Options
from foredraft.kernels.choose import choose_device, choose_kernels
from foredraft.targets.config import read_spec
from foredraft.targets.dense import DenseTarget, DenseWeights
from foredraft.targets.interface import Target

log = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


class Placement(Options):
    """Where and how the target runs."""

    device: str = "auto"
    """A torch device. auto is CUDA where there is one, else the CPU."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Precision of the target's weights. auto keeps the checkpoint's."""
    kernels: Literal["auto", "portable", "torch"] = "auto"
    """On a CPU: the fastest native kernels, the portable ones, or plain PyTorch."""


class TargetSource:
    """Making one reads the config; `fingerprint` fetches the weights; `load` reads them."""

    def __init__(self, name: str | Path, placement: Placement) -> None:
        self._placement, self._device = placement, choose_device(placement.device)
        self.folder = locate(name, _SMALL_FILES, "target")
        self.spec = read_spec(str(name), self.folder)

    @cached_property
    def _weights(self) -> DenseWeights:
        return DenseWeights(self.spec)

    @property
    def fingerprint(self) -> str:
        return self._weights.fingerprint

    def load(self) -> Target:
        wanted = self._placement.dtype
        dtype = self._weights.dtype if wanted == "auto" else getattr(torch, wanted)
        kernels = choose_kernels(self._device, dtype, self._placement.kernels)
        log.info(
            "%s: dense %s decoder, %s weights on %s, kernels: %s",
            *(self.spec.name, self.spec.family, str(dtype).removeprefix("torch.")),
            *(kernels.device, kernels.name),
        )
        return DenseTarget(self.spec, self._weights, kernels, dtype)
