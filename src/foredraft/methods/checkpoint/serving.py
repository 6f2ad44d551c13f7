"""The flags and settings that make each serving engine draft a chain with a drafter.

`method` is a method's name in vLLM, and `depth` the chain's length. `drafter` is the drafter's
path, which for llama.cpp is its GGUF file's, or None for MTP modules inside the target.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from foredraft.core.files import user_path
from foredraft.methods.checkpoint.files import DrafterFiles

TRTLLM_FILE = "speculative_config.yaml"
TRTLLM_NAMES = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark", "mtp": "MTP"}


def trtllm_settings(files: DrafterFiles) -> dict[str, Any]:
    """The TensorRT-LLM settings that an export left beside a drafter, if any.

    That engine reads the aux layers only from there.
    """
    try:
        text = (user_path(files.name) / TRTLLM_FILE).read_bytes()
        return dict(yaml.safe_load(text)["speculative_config"])
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        return {}


def trtllm_config(method: str, depth: int, drafter: str | None) -> dict[str, Any]:
    """TensorRT-LLM's `speculative_config`."""
    config = {"decoding_type": TRTLLM_NAMES[method], "max_draft_len": depth}
    if drafter:
        config["speculative_model"] = drafter
    return config


def write_trtllm_file(
    folder: Path, method: str, depth: int, drafter: str | None, extra: dict[str, Any]
) -> None:
    config = trtllm_config(method, depth, drafter) | extra
    text = yaml.safe_dump({"speculative_config": config}, sort_keys=False)
    (folder / TRTLLM_FILE).write_text(text, encoding="utf-8")


def engine_flags(engine: str, method: str, depth: int, drafter: str | None) -> list[str]:
    """The command-line arguments for vLLM, llama.cpp or SGLang."""
    if engine == "vllm":
        return _vllm_flags(method, depth, drafter)
    if engine == "llamacpp":
        return _llamacpp_flags(method, depth, drafter)
    assert engine == "sglang"
    return _sglang_flags(method, depth, drafter)


def _vllm_flags(method: str, depth: int, drafter: str | None) -> list[str]:
    config = {"method": method, "num_speculative_tokens": depth}
    if drafter:
        config["model"] = drafter
    return ["--speculative-config", json.dumps(config)]


def _llamacpp_flags(method: str, depth: int, drafter: str | None) -> list[str]:
    flags = ["-md", drafter] if drafter else []
    flags += ["--spec-type", f"draft-{method}"]
    flags += ["--spec-draft-n-max", str(depth)]
    return flags


def _sglang_flags(method: str, depth: int, drafter: str | None) -> list[str]:
    flags = ["--speculative-algorithm", "NEXTN" if method == "mtp" else method.upper()]
    if drafter:
        flags += ["--speculative-draft-model-path", drafter]
    if method in ("eagle3", "mtp"):
        flags += ["--speculative-num-steps", str(depth)]
        flags += ["--speculative-eagle-topk", "1"]
    if method != "dspark":
        flags += ["--speculative-num-draft-tokens", str(depth + 1)]  # SGLang counts the root too
    return flags
