"""Moving weights between checkpoint files and our layers. Every tensor is accounted for."""

import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.files import locate, read_json
from foredraft.kernels.torch_ops import Kernels
from foredraft.nn.layers import Foreign, Linear, RMSNorm

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MISMATCH = "the weights do not match config.json, so restore both from the same source"
_LAYOUTS = (SINGLE, INDEX), ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, known from its file's header."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for anything but the three float types
    make: Callable[[], Tensor] | None = field(default=None, compare=False)  # if not read as it lies

    @classmethod
    def of(cls, file: Path, name: str, tensor: Tensor) -> Self:
        dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else None
        return cls(file, name, tuple(tensor.shape), dtype, lambda: tensor)

    def derived(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Changed when it is read, so that nothing is held until then."""
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)
        return replace(self, shape=shape, make=lambda: change(self.read()))

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.make:
            return self.make()[rows]
        # Opened for each tensor, so that the file's pages leave our memory along with it.
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[rows]


def has_weights(name: str | Path, what: str) -> bool:
    """Under one of the names that `open_weights` knows."""
    return any((locate(name, pair, what) / file).exists() for pair in _LAYOUTS for file in pair)


def all_present(folder: Path) -> bool:
    """Whether it has every file that `open_weights` would read."""
    for layout in _LAYOUTS:
        if (files := _listed(folder, *layout, lambda _: True)) is not None:
            return all((folder / file).exists() for file in files)
    return False


def open_weights(
    name: str | Path, what: str, wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, Stored]:
    """The `wanted` tensors of a folder or hub repository. Shards with none are not fetched."""
    for layout in _LAYOUTS:
        folder = locate(name, layout, what)
        if (files := _listed(folder, *layout, wanted)) is not None:
            if shards := [file for file in files if file not in layout]:
                folder = locate(name, shards, what)
            return {t.name: t for file in files for t in open_file(folder / file) if wanted(t.name)}
    raise ForedraftError(f"{what} {name} has no {SINGLE}; give a folder with its weights")


def _listed(
    folder: Path, single: str, index: str, wanted: Callable[[str], bool]
) -> list[str] | None:
    """The files that hold the `wanted` tensors, or None if the folder has another layout."""
    if (folder / single).exists():
        return [single]
    if not (folder / index).exists():
        return None
    places = read_json(folder / index).get("weight_map", {})
    return sorted({file for key, file in places.items() if wanted(key)})


def open_file(path: Path) -> list[Stored]:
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
    fix = MISMATCH
    expected = {name: tuple(tensor.shape) for name, tensor in checkpoint_tensors(model).items()}
    for name, shape in expected.items():
        if name not in stored:
            raise ForedraftError(f"{owner} lacks the tensor {name}; {fix}")
        found = stored[name]
        if found.shape != shape:
            raise ForedraftError(
                f"{owner} has {found.name} of shape {list(found.shape)}, not {list(shape)}; {fix}"
            )
        if found.dtype is None:
            raise ForedraftError(f"{owner} has {found.name} quantised; use bf16, fp16 or fp32")
    for name in sorted(stored.keys() - expected.keys() - set(extra)):
        raise ForedraftError(f"{owner} has a tensor that nothing uses, {stored[name].name}; {fix}")


def load(
    model: nn.Module,
    stored: Mapping[str, Stored],
    kernels: Kernels,
    dtype: torch.dtype | None = None,
) -> None:
    """Fill a checked meta-device model for decoding, holding one layer's tensors at a time."""

    def read(parts: Mapping[str, int], kind: str) -> Tensor:
        tensors = [stored[f"{part}.{kind}"].read() for part in parts]
        tensor = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        return tensor.to(dtype or tensor.dtype)

    for layer, parts in _leaves(model):
        layer.install(kernels, **{kind: read(parts, kind) for kind, _ in layer.named_parameters()})
    for path, foreign in _foreign(model):
        names = foreign.layer.state_dict()
        foreign.install(kernels, {name: stored[f"{path}.{name}"].read() for name in names})


def fill(model: nn.Module, stored: Mapping[str, Stored], device: torch.device) -> Any:
    """A checked meta-device model, with ordinary fp32 parameters."""
    for name, tensor in checkpoint_tensors(model.to_empty(device=device)).items():
        tensor.copy_(stored[name].read())
    return model


def checkpoint_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A trainable model's parameters by their checkpoint names, with fused matrices split."""
    return {
        f"{part}.{kind}": tensor
        for layer, parts in _leaves(model)
        for kind, parameter in layer.named_parameters()
        for part, tensor in zip(parts, parameter.detach().split([*parts.values()]), strict=True)
    } | {
        f"{path}.{name}": tensor
        for path, foreign in _foreign(model)
        for name, tensor in foreign.layer.state_dict().items()
    }


def _foreign(model: nn.Module) -> list[tuple[str, Foreign]]:
    return [(path, layer) for path, layer in model.named_modules() if isinstance(layer, Foreign)]


def _leaves(model: nn.Module) -> Iterator[tuple[Linear | RMSNorm, dict[str, int]]]:
    """Each layer that has weights, with the checkpoint name and the rows of each of its parts."""
    for path, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.parts:
            parent = path[: path.rfind(".") + 1]
            yield layer, {parent + part: rows for part, rows in layer.parts.items()}
        elif isinstance(layer, Linear | RMSNorm):
            yield layer, {path: len(layer.weight)}
