"""Moving weights between checkpoint files and our layers. Every tensor is accounted for.

Files are opened here, and not by `huggingface_hub`'s loaders. Those read a whole file into a state
dict, and copy it into parameters of the same names. We check shapes from the headers before reading
anything, fetch only the shards that are needed, and fuse and pack one layer at a time.
"""

import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import locate, read_json
from foredraft.core.progress import ReportProgress, ignore_progress
from foredraft.kernels.quantized import Blocks, stack
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign, Linear, RMSNorm, Weights

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MISMATCH = "the weights do not match config.json, so restore both from the same source"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class _FileNames(NamedTuple):
    """The names that a format gives to its one file of weights, and to the index of its shards."""

    single: str
    shard_index: str


_FORMATS = (
    _FileNames(SINGLE, INDEX),
    _FileNames("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


@dataclass(frozen=True)
class Stored:
    """A checkpoint's tensor, whose shape and dtype are known before it is read."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for anything but the three float types
    # Gives the tensor, if that is not simply the one called `name` in a safetensors `file`.
    make: Callable[[], Tensor] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, file: Path, name: str, tensor: Tensor) -> Self:
        """Wrap a tensor that is already loaded."""
        dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else None
        return cls(file, name, tuple(tensor.shape), dtype, lambda: tensor)

    def derived(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This tensor with `change` applied when it is read, so nothing is held until then."""
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)
        return replace(self, shape=shape, make=lambda: change(self.read()))

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.make:
            return self.make()[rows]
        # Opened for each tensor, so that the file's pages leave our memory along with it.
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[rows]

    def read_weight(self, dtype: torch.dtype | None) -> Tensor | Blocks:
        """What `Kernels.pack` should get: the tensor in `dtype`, or a GGUF file's own blocks."""
        tensor = self.read()
        return tensor.to(dtype or tensor.dtype)


def has_weights(name: str | Path, what: str) -> bool:
    """Whether a folder or hub repository has weights under a name that `open_weights` knows."""
    for file_names in _FORMATS:
        folder = locate(name, file_names, what)
        if any((folder / file).exists() for file in file_names):
            return True
    return False


def all_present(folder: Path) -> bool:
    """Whether the folder has every file that `open_weights` would read."""
    for file_names in _FORMATS:
        files = _files_holding(folder, file_names, wanted=lambda _: True)
        if files is not None:
            return all((folder / file).exists() for file in files)
    return False


def open_weights(
    name: str | Path, what: str, wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, Stored]:
    """The `wanted` tensors of a folder or hub repository. Shards with none are not fetched.

    `what` names the model in errors, as in "drafter".
    """
    for file_names in _FORMATS:
        folder = locate(name, file_names, what)
        files = _files_holding(folder, file_names, wanted)
        if files is None:
            continue
        shards = [file for file in files if file not in file_names]
        if shards:
            folder = locate(name, shards, what)  # this downloads them
        tensors = [tensor for file in files for tensor in open_file(folder / file)]
        return {tensor.name: tensor for tensor in tensors if wanted(tensor.name)}
    raise ForedraftError(f"{what} {name} has no {SINGLE}; give a folder with its weights")


def _files_holding(
    folder: Path, file_names: _FileNames, wanted: Callable[[str], bool]
) -> list[str] | None:
    """The files that hold the `wanted` tensors, or None if the folder has another format."""
    if (folder / file_names.single).exists():
        return [file_names.single]
    index = folder / file_names.shard_index
    if not index.exists():
        return None
    weight_map = read_json(index).get("weight_map", {})
    return sorted({file for name, file in weight_map.items() if wanted(name)})


def open_file(path: Path) -> list[Stored]:
    """The tensors of a safetensors or PyTorch file. A file of one bare tensor gives it no name."""
    try:
        if path.suffix != ".safetensors":
            return _open_pickle(path)
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (no dict)
            return [
                Stored(path, key, tuple(header.get_shape()), _FLOATS.get(header.get_dtype()))
                for key, header in headers.items()
            ]
    except (OSError, SafetensorError) as error:
        raise ForedraftError(
            f"cannot read {path} ({first_line(error)}); download or copy it again"
        ) from None


def _open_pickle(path: Path) -> list[Stored]:
    """PyTorch's restricted unpickler builds tensors and plain containers, and runs no code."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        named = {"": tensors} if isinstance(tensors, Tensor) else tensors
        return [Stored.of(path, key, tensor) for key, tensor in named.items()]
    except OSError:
        raise
    except Exception:  # a damaged pickle may raise anything
        raise ForedraftError(
            f"{path} is damaged, or holds more than tensors and so could run code; "
            "use a copy saved as safetensors"
        ) from None


def check(
    model: nn.Module, stored: Mapping[str, Stored], owner: str, extra: Collection[str] = ()
) -> None:
    """Refuse a missing, misshapen or unused tensor. `extra` names those that the caller reads."""
    expected = {name: tuple(tensor.shape) for name, tensor in checkpoint_tensors(model).items()}
    for name, shape in expected.items():
        if name not in stored:
            raise ForedraftError(f"{owner} lacks the tensor {name}; {MISMATCH}")
        found = stored[name]
        if found.shape != shape:
            raise ForedraftError(
                f"{owner} has {found.name} of shape {list(found.shape)}, not {list(shape)}; "
                f"{MISMATCH}"
            )
        if found.dtype is None:
            raise ForedraftError(f"{owner} has {found.name} quantised; use bf16, fp16 or fp32")
    unused = stored.keys() - expected.keys() - set(extra)
    if unused:
        first = stored[min(unused)].name
        raise ForedraftError(f"{owner} has a tensor that nothing uses, {first}; {MISMATCH}")


def load(
    model: nn.Module,
    stored: Mapping[str, Stored],
    kernels: Kernels,
    dtype: torch.dtype | None = None,
    embedding_and_head: Collection[nn.Module] = (),
    report: ReportProgress = ignore_progress,
) -> None:
    """Fill a checked meta-device model for decoding, holding one layer's tensors at a time."""

    def read_fused(parts: Mapping[str, int], kind: str) -> Any:
        """`kind` is "weight" or "bias"."""
        return stack([stored[f"{part}.{kind}"].read_weight(dtype) for part in parts])

    layers = list(_weighted_layers(model))
    for index, (layer, parts) in enumerate(layers):
        kinds = [kind for kind, _ in layer.named_parameters()]
        own_kernels = at_least_8_bits(kernels) if layer in embedding_and_head else kernels
        layer.install(own_kernels, **{kind: read_fused(parts, kind) for kind in kinds})
        report((index + 1) / len(layers), "")
    for path, foreign in _foreign_layers(model):
        names = foreign.layer.state_dict()
        foreign.install(kernels, {name: stored[f"{path}.{name}"].read() for name in names})


def at_least_8_bits(kernels: Kernels) -> Kernels:
    """The kernels for an embedding or a head, where rounding to 4 bits costs the most accuracy."""
    return kernels.quantizing(8) if kernels.bits and kernels.bits < 8 else kernels


def fill(model: nn.Module, stored: Mapping[str, Stored], device: torch.device) -> Any:
    """Fill a checked meta-device model with ordinary fp32 parameters, and return it."""
    model.to_empty(device=device)
    for name, tensor in checkpoint_tensors(model).items():
        tensor.copy_(stored[name].read())
    return model


def checkpoint_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of a trainable model's parameters by checkpoint name, with fused matrices split."""
    tensors = {}
    for layer, parts in _weighted_layers(model):
        for kind, parameter in layer.named_parameters():
            pieces = parameter.detach().split(list(parts.values()))
            for part, piece in zip(parts, pieces, strict=True):
                tensors[f"{part}.{kind}"] = piece
    for path, foreign in _foreign_layers(model):
        # Not `state_dict`, on which FSDP2 frees the whole weights that the views above point to.
        for prefix, module in foreign.layer.named_modules(prefix=path):
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    tensors[f"{prefix}.{name}"] = tensor.detach()
    return tensors


def _foreign_layers(model: nn.Module) -> list[tuple[str, Foreign]]:
    return [(path, layer) for path, layer in model.named_modules() if isinstance(layer, Foreign)]


def _weighted_layers(
    model: nn.Module,
) -> Iterator[tuple[Linear | RMSNorm | Weights, dict[str, int]]]:
    """Each of our layers that has weights, with the number of rows of each part that it fuses.

    The parts are keyed by their checkpoint names. A layer that fuses nothing has one part.
    """
    for path, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.parts:
            parent_prefix = path[: path.rfind(".") + 1]
            yield layer, {parent_prefix + part: rows for part, rows in layer.parts.items()}
        elif isinstance(layer, Linear | RMSNorm | Weights):
            yield layer, {path: len(layer.weight)}
