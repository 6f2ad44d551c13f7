"""What each engine is told, to draft a chain with a method. Methods go by their names in vLLM."""

import json
from contextlib import suppress
from typing import Any

import yaml

from foredraft.core.files import user_path
from foredraft.methods.checkpoint.files import DrafterFiles

TRTLLM_FILE = "speculative_config.yaml"
TRTLLM_NAMES = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark", "mtp": "MTP"}


def trtllm_settings(files: DrafterFiles) -> dict[str, Any]:
    """Those that an export left beside the files. That engine reads its taps only from there."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        text = (user_path(files.name) / TRTLLM_FILE).read_bytes()
        return dict(yaml.safe_load(text)["speculative_config"])
    return {}


def trtllm_config(method: str, depth: int, drafter: str | None) -> dict[str, Any]:
    """`drafter` is None for modules inside the target."""
    config = {"decoding_type": TRTLLM_NAMES[method], "max_draft_len": depth}
    return config | ({"speculative_model": drafter} if drafter else {})


def engine_flags(engine: str, method: str, depth: int, drafter: str | None) -> list[str]:
    if engine == "vllm":
        config = {"method": method, "num_speculative_tokens": depth}
        return [
            "--speculative-config",
            json.dumps(config | ({"model": drafter} if drafter else {})),
        ]
    if engine == "llamacpp":
        model = ["-md", "drafter.gguf"] if drafter else []
        return [*model, "--spec-type", f"draft-{method}", "--spec-draft-n-max", str(depth)]
    assert engine == "sglang"
    flags: dict[str, Any] = {"algorithm": method.upper() if drafter else "NEXTN"}
    flags |= {"draft-model-path": drafter} if drafter else {}
    flags |= {"num-steps": depth, "eagle-topk": 1} if method in ("eagle3", "mtp") else {}
    flags |= {} if method == "dspark" else {"num-draft-tokens": depth + 1}  # the root counts
    return [word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))]
