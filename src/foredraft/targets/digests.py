"""What identifies a target for stored work: a digest of each part that decides its output.

`TargetSource.fingerprint` is looser, so that a drafter serves its target in any precision.
"""

from collections.abc import Sequence
from pathlib import Path

from foredraft.core.digest import digest_file, digest_large_files, digest_value
from foredraft.core.files import read_json
from foredraft.targets.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from foredraft.targets.config import ModelConfig
from foredraft.targets.source import TargetSource

_TOKENIZER_FILES = (
    "tokenizer*.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "*processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
# These keys say where and by what a config was saved.
_INCIDENTAL_KEYS = {
    "_name_or_path",
    "base_model_name_or_path",
    "transformers_version",
    "peft_version",
}


def target_digests(source: TargetSource, with_weights: bool) -> dict[str, str]:
    """A digest each of the config, the adapter, the tokenizer and the weights.

    Without `with_weights`, the last is left out, and no weight file is fetched or read.
    """
    digests = _gguf_digests(source.config) if source.is_gguf else _folder_digests(source.folders)
    if with_weights:
        shards = sorted({tensor.file for tensor in source.checkpoint.stored.values()})
        digests["weights"] = digest_value([source.fingerprint, digest_large_files(shards)])
    return digests


def _folder_digests(folders: Sequence[Path]) -> dict[str, str]:
    *adapters, base = folders
    digests = {
        "config": _config_digest(base),
        "adapter": digest_value([_adapter_digest(folder) for folder in adapters]),
    }
    if tokenizer_files := _tokenizer_files(folders):
        digests["tokenizer"] = digest_value([digest_file(path) for path in tokenizer_files])
    return digests


def _gguf_digests(config: ModelConfig) -> dict[str, str]:
    """Of the file's own keys, which stay the same however a later release reads them."""
    file = config.gguf
    assert file is not None

    def section(prefix: str) -> dict[str, object]:
        return {key: value for key, value in file.metadata.items() if key.startswith(prefix)}

    return {
        "config": digest_value(section(f"{file.architecture}.")),
        "adapter": digest_value([]),
        "tokenizer": digest_value(section("tokenizer.")),
    }


def _config_digest(folder: Path) -> str:
    """A digest of config.json, and of the one generation setting that we apply: the EOS ids."""
    generation = folder / "generation_config.json"
    end_tokens = read_json(generation).get("eos_token_id") if generation.is_file() else None
    return digest_value([_settings_in(folder / "config.json"), end_tokens])


def _adapter_digest(folder: Path) -> str:
    weights = digest_large_files([folder / ADAPTER_WEIGHTS])
    return digest_value([_settings_in(folder / ADAPTER_CONFIG), weights])


def _settings_in(path: Path) -> dict[str, object]:
    return {key: value for key, value in read_json(path).items() if key not in _INCIDENTAL_KEYS}


def _tokenizer_files(folders: Sequence[Path]) -> list[Path]:
    return [
        path
        for folder in folders
        for pattern in _TOKENIZER_FILES
        for path in sorted(folder.glob(pattern))
        if path.is_file()
    ]
