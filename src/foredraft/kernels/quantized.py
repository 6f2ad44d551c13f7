"""Weights in GGUF's block-quantised types, as a file holds them, before they are packed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The types that the C kernels multiply as they are. Any other is widened.
NATIVE_TYPES = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")


@dataclass(frozen=True)
class Blocks:
    """A matrix of one GGUF type. A row is a run of blocks, so rows can be picked or reordered."""

    type_name: str  # a member of `gguf.GGMLQuantizationType`, such as "Q4_K"
    data: Tensor  # [outputs, bytes of a row] uint8
    inputs: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.data), self.inputs))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Tensor) -> "Blocks":
        return Blocks(self.type_name, self.data[rows], self.inputs)

    def widen(self) -> Tensor:
        """The values that the blocks stand for, as [outputs, inputs] fp32."""
        import gguf

        ggml_type = gguf.GGMLQuantizationType[self.type_name]
        values = gguf.dequantize(self.data.contiguous().numpy(), ggml_type)
        return torch.from_numpy(values).view(self.shape)


@dataclass(frozen=True)
class Stacked:
    """Matrices of different types, one above the other. A Q4_K_M file's Q, K and V are such."""

    parts: tuple[Tensor | Blocks, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.parts[0].shape[1]))

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)


# What `Kernels.pack` takes: a matrix [outputs, inputs].
Weight = Tensor | Blocks | Stacked


def stack(matrices: Sequence[Tensor | Blocks]) -> Weight:
    """`torch.cat` along the outputs. Neighbours of one type become one matrix."""
    parts = [matrices[0]]
    for matrix in matrices[1:]:
        last = parts[-1]
        if isinstance(last, Tensor) and isinstance(matrix, Tensor):
            parts[-1] = torch.cat([last, matrix])
        elif (
            isinstance(last, Blocks)
            and isinstance(matrix, Blocks)
            and last.type_name == matrix.type_name
        ):
            parts[-1] = Blocks(last.type_name, torch.cat([last.data, matrix.data]), last.inputs)
        else:
            parts.append(matrix)
    return parts[0] if len(parts) == 1 else Stacked(tuple(parts))


def widen(weight: Weight) -> Tensor:
    """A tensor as it is, and anything else in fp32."""
    if isinstance(weight, Stacked):
        return torch.cat([widen(part).float() for part in weight.parts])
    return weight.widen() if isinstance(weight, Blocks) else weight
