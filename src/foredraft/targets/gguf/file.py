"""A GGUF model: the metadata and the tensors of one file, or of all the shards of a split one."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import torch
from gguf import GGMLQuantizationType, LlamaFileType

from foredraft.core.errors import ForedraftError
from foredraft.targets.gguf.find import SHARD_NAME
from foredraft.targets.gguf.header import Header, TensorEntry, damaged, read_header

_T = TypeVar("_T")

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


class GgufFile:
    """A language model's GGUF file, with its other shards. Making one reads only the headers.

    Attributes:
        path: The file, or its first shard, which has the metadata.
        tensors: By their names in the file.
    """

    def __init__(self, path: Path) -> None:
        paths = _shard_paths(path)
        headers = [read_header(shard) for shard in paths]
        _check_shards(paths, headers)
        self.path = paths[0]
        self.metadata = headers[0].metadata
        self.tensors: dict[str, TensorEntry] = {}
        for header in headers:
            for tensor in header.tensors:
                if tensor.name in self.tensors:
                    raise damaged(tensor.file, f"the model has the tensor {tensor.name} twice")
                self.tensors[tensor.name] = tensor
        self.architecture = self.require("general.architecture", str)
        self._check_is_language_model()

    def get(self, key: str, kind: type[_T]) -> _T | None:
        """The value of a key, in which {arch} stands for the architecture. None if it is absent."""
        key = self._spelt(key)
        value: Any = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if value is not None and (type(value) is not kind or not is_finite):
            raise damaged(self.path, f"its {key} is {value!r:.40}")
        return value

    def require(self, key: str, kind: type[_T]) -> _T:
        value = self.get(key, kind)
        if value is None:
            raise damaged(self.path, f"it has no {self._spelt(key)}")
        return value

    def get_list(self, key: str, kind: type[_T]) -> list[_T] | None:
        values = self.get(key, list)
        if values and type(values[0]) is not kind:  # an array's items have one type
            raise damaged(self.path, f"its {self._spelt(key)} holds {values[0]!r:.40}")
        return values

    def refusal(self, cause: str) -> ForedraftError:
        """The error for a sound file that we cannot run. `cause` follows the file's name."""
        return ForedraftError(f"{self.path} {cause}; use the model's safetensors instead")

    @property
    def is_quantised(self) -> bool:
        return any(tensor.ggml_type not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def main_type(self) -> GGMLQuantizationType:
        """The type that most of the weights have."""
        counts: Counter[GGMLQuantizationType] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.ggml_type] += math.prod(tensor.shape)
        return counts.most_common(1)[0][0]

    @property
    def type_name(self) -> str:
        """What the file's mix of types is called, such as Q4_K_M."""
        try:
            name = LlamaFileType(self.metadata["general.file_type"]).name
        except (KeyError, ValueError):
            return self.main_type.name
        return name.partition("_")[2] or self.main_type.name  # after MOSTLY_ or ALL_

    def _spelt(self, key: str) -> str:
        return key.replace("{arch}", self.architecture) if "{arch}" in key else key

    def _check_is_language_model(self) -> None:
        kind = self.get("general.type", str)
        if kind == "adapter":
            raise ForedraftError(
                f"{self.path} is a LoRA adapter; merge it into its model with llama-export-lora"
            )
        if kind in ("mmproj", "clip-vision") or self.architecture == "clip":
            raise ForedraftError(
                f"{self.path} is a multimodal projector; give the language model's GGUF file"
            )
        if kind == "imatrix":
            raise ForedraftError(f"{self.path} is an importance matrix; give the model's GGUF file")
        if self.architecture.startswith(("eagle", "dflash", "dspark")):
            raise ForedraftError(
                f"{self.path} is a trained drafter in llama.cpp's format, which is not supported; "
                "pass the folder that it was converted from as --drafter"
            )
        if not self.tensors:
            raise ForedraftError(f"{self.path} has no weights; give the model's GGUF file")


def _shard_paths(path: Path) -> list[Path]:
    """All the shards, given any of them. A file that is not split is its only shard."""
    match = SHARD_NAME.fullmatch(path.name)
    if not match or not path.exists():
        return [path]
    count = int(match["count"])
    paths = []
    for number in range(1, count + 1):
        shard = path.with_name(f"{match['stem']}-{number:05}-of-{count:05}{path.suffix}")
        if not shard.exists():
            raise ForedraftError(
                f"{shard} is missing; put all {count} shards of the model in that folder"
            )
        paths.append(shard)
    return paths or [path]


def _check_shards(paths: list[Path], headers: list[Header]) -> None:
    """Check that each shard says that it is what its name says, and that they add up."""
    count = headers[0].metadata.get("split.count") or 1
    if len(paths) == 1:
        if count != 1:
            raise ForedraftError(
                f"{paths[0]} is one of {count!r:.20} shards; keep them in one folder, under their "
                "names of the form NAME-00001-of-0000N.gguf"
            )
        return
    num_tensors = sum(len(header.tensors) for header in headers)
    total = headers[0].metadata.get("split.tensors.count")
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        stated = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if stated != [index, len(paths), total]:
            raise ForedraftError(
                f"{path} is not shard {index + 1} of the {len(paths)} of this model; "
                "download its shards again"
            )
    if total != num_tensors:
        raise ForedraftError(
            f"the shards of {paths[0]} hold {num_tensors} tensors, not {total!r:.20}, so one is "
            "from another model; download them again"
        )
