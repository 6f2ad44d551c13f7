"""The memory that a GGUF file's weights take once loaded, and the log line if that is more."""

import logging
import math
from collections.abc import Iterable

import torch
from rich.filesize import decimal

from foredraft.kernels.quantized import NATIVE_TYPES
from foredraft.targets.gguf.file import FLOAT_TYPES, GgufFile
from foredraft.targets.gguf.header import TensorEntry

log = logging.getLogger(__name__)

_FALLBACK_DTYPE = torch.float16  # in which the C kernels keep a type that they do not multiply


def loaded_bytes(file: GgufFile, widened_to: torch.dtype | None) -> int:
    """With `widened_to`, every tensor takes that dtype. Otherwise the C kernels hold them."""
    if widened_to:
        return _bytes_as(file.tensors.values(), widened_to)
    foreign = _foreign_tensors(file)
    growth = _bytes_as(foreign, _FALLBACK_DTYPE) - _stored_bytes(foreign)
    return _stored_bytes(file.tensors.values()) + growth


def log_all_widened(file: GgufFile, dtype: torch.dtype, reason: str) -> None:
    log.warning(
        "%s is widened to %s at load, since %s. Its weights take %s, not %s.",
        file.path.name,
        str(dtype).removeprefix("torch."),
        reason,
        decimal(loaded_bytes(file, dtype)),
        decimal(_stored_bytes(file.tensors.values())),
    )


def log_foreign_types(file: GgufFile) -> None:
    """Say what the types cost that the C kernels lack, if the file has any."""
    foreign = _foreign_tensors(file)
    if foreign:
        log.warning(
            "%s has %d tensors in %s, for which there is no kernel. They are widened to 16 bits, "
            "and take %s, not %s. The types with kernels are %s.",
            file.path.name,
            len(foreign),
            " and ".join(sorted({tensor.ggml_type.name for tensor in foreign})),
            decimal(_bytes_as(foreign, _FALLBACK_DTYPE)),
            decimal(_stored_bytes(foreign)),
            ", ".join(NATIVE_TYPES),
        )


def _foreign_tensors(file: GgufFile) -> list[TensorEntry]:
    return [
        tensor
        for tensor in file.tensors.values()
        if tensor.ggml_type not in FLOAT_TYPES and tensor.ggml_type.name not in NATIVE_TYPES
    ]


def _stored_bytes(tensors: Iterable[TensorEntry]) -> int:
    return sum(tensor.num_bytes for tensor in tensors)


def _bytes_as(tensors: Iterable[TensorEntry], dtype: torch.dtype) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors) * dtype.itemsize
