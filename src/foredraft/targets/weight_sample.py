"""Recognising a model across quantisations, which its fingerprint cannot: rounding flips signs.

GGUF keeps a model's norms unrounded, so those must be equal. Its matrices must differ by no more
than their types round. A fine-tune passes only if it left the norms alone, and moved the matrices
less than that.
"""

import base64
import hashlib
import math
import re
import statistics
from collections.abc import Mapping
from typing import Self, TypeVar

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from pydantic import BaseModel
from torch import Tensor

from foredraft.nn.weights import Stored
from foredraft.targets.gguf.stored import GgufStored

_T = TypeVar("_T")

_FORMAT_VERSION = 1
_SAMPLED_NORMS = 8
_SAMPLED_MATRICES = 6
_SAMPLED_VALUES = 128  # of a matrix's first row
# A type's relative error is about 2 ** (1 - bits), where the bits include the scales. Floats count
# as bf16, since they may have been converted through it.
_FLOAT_BITS = 9
# SmolLM2's files reach 1.15 times that error, and weights with more outliers round worse.
_ERROR_MARGIN = 2.0

_IN_LAYER = re.compile(r"\.(\d+\..+)")
# Checkpoints and GGUF files name or lay out these differently, or only one of them has them.
_NOT_COMPARABLE = re.compile("expert|moe|vision|visual|image|audio|mtp")


class MatrixSample(BaseModel):
    """The start of a matrix's first row."""

    values: str  # fp16, in Base64
    bits: float  # what its type takes for each weight


class WeightSample(BaseModel):
    """A little of a target's weights, by their names from the layer's index on. It is stored."""

    format_version: int = _FORMAT_VERSION
    gguf: bool = False
    norms: dict[str, str] = {}  # digests
    matrices: dict[str, MatrixSample] = {}

    @classmethod
    def of(cls, stored: Mapping[str, Stored]) -> Self:
        tensors = _comparable(stored)
        norms = [
            (name, tensor)
            for name, tensor in tensors.items()
            if len(tensor.shape) == 1 and re.search(r"(norm|ln_?\w*)\.weight", name)
        ]
        matrices = [(name, tensor) for name, tensor in tensors.items() if len(tensor.shape) == 2]
        return cls(
            gguf=_is_gguf(stored),
            norms={name: _digest(norm) for name, norm in _spaced(norms, _SAMPLED_NORMS)},
            matrices={
                name: MatrixSample(values=_encode(_first_values(matrix)), bits=_bits(matrix))
                for name, matrix in _spaced(matrices, _SAMPLED_MATRICES)
            },
        )

    def matches(self, stored: Mapping[str, Stored]) -> bool:
        """Whether these tensors are the sampled model's, with either or both in a GGUF file."""
        tensors = _comparable(stored)
        if self.format_version != _FORMAT_VERSION or not (self.gguf or _is_gguf(stored)):
            return False
        names = self.norms.keys() | self.matrices.keys()
        if not (self.norms and self.matrices and names <= tensors.keys()):
            return False
        if any(_digest(tensors[name]) != digest for name, digest in self.norms.items()):
            return False
        errors = [_scaled_error(sample, tensors[name]) for name, sample in self.matrices.items()]
        return statistics.fmean(errors) <= _ERROR_MARGIN


def _is_gguf(stored: Mapping[str, Stored]) -> bool:
    return any(isinstance(tensor, GgufStored) for tensor in stored.values())


def _comparable(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The layers' float and GGUF tensors, in the order of their names."""
    tensors = {}
    for name, tensor in stored.items():
        match = _IN_LAYER.search(name)
        if match and tensor.dtype is not None and not _NOT_COMPARABLE.search(name):
            tensors[match[1]] = tensor
    return dict(sorted(tensors.items()))


def _spaced(items: list[_T], count: int) -> list[_T]:
    return items[:: len(items) // count + 1]


def _digest(norm: Stored) -> str:
    # Some families' gains are stored with one added, which loses the last bits of a small one.
    gains = (norm.read().float() + 1 - 1).bfloat16()
    return hashlib.sha256(gains.view(torch.uint8).numpy().tobytes()).hexdigest()[:8]


def _first_values(matrix: Stored) -> Tensor:
    return matrix.read(slice(1)).flatten()[:_SAMPLED_VALUES].float()


def _encode(values: Tensor) -> str:
    return base64.b64encode(values.half().numpy().tobytes()).decode()


def _bits(matrix: Stored) -> float:
    if not isinstance(matrix, GgufStored):
        return _FLOAT_BITS
    block_size, block_bytes = GGML_QUANT_SIZES[matrix.entries[0].ggml_type]
    return min(_FLOAT_BITS, 8 * block_bytes / block_size)


def _scaled_error(sample: MatrixSample, matrix: Stored) -> float:
    """How far apart the two are, in units of the error that their types explain."""
    ours = _first_values(matrix)
    try:
        theirs = torch.tensor(np.frombuffer(base64.b64decode(sample.values), np.float16)).float()
    except ValueError:
        return math.inf
    if theirs.shape != ours.shape:
        return math.inf
    expected_error = math.hypot(*(2 ** (1 - max(1, bits)) for bits in (sample.bits, _bits(matrix))))
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20)) / expected_error
