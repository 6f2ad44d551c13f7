"""The shell command with which each engine serves an exported drafter."""

import logging
import shlex
from pathlib import Path

import yaml

from foredraft.core.files import located
from foredraft.methods.checkpoint.drafter_checkpoint import Package
from foredraft.methods.checkpoint.serving import TRTLLM_FILE, engine_flags, trtllm_config
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

_SAFETENSORS = "TARGET_FOLDER"  # the user puts the folder of the target's safetensors in its place


def serving_command(
    engine: str, method: str, package: Package, *, source: TargetSource, staging: Path, folder: Path
) -> str:
    """The command that serves `package` from `folder`. `method` is the method's name in vLLM.

    TensorRT-LLM's command names a config file. That is written to `staging`, whose files are
    later moved to `folder`.
    """
    out = str(folder.resolve())
    if engine == "speculators":  # its files name the target
        return shlex.join(["vllm", "serve", out])

    if package.in_target:
        model = out
        drafter = None
    else:
        model = _target_for(engine, source)
        drafter = out

    if engine == "trtllm":
        config = trtllm_config(method, package.depth, drafter) | package.trtllm
        text = yaml.safe_dump({"speculative_config": config}, sort_keys=False)
        (staging / TRTLLM_FILE).write_text(text, encoding="utf-8")
        return shlex.join(["trtllm-serve", model, "--config", f"{out}/{TRTLLM_FILE}"])

    flags = engine_flags(engine, method, package.depth, drafter)
    if engine == "vllm":
        return shlex.join(["vllm", "serve", model, *flags])
    if engine == "sglang":
        return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", model, *flags])
    return _llama_cpp_commands(model, drafter, flags, model if source.is_gguf else "target.gguf")


def _target_for(engine: str, source: TargetSource) -> str:
    """What the command calls the target. Only llama.cpp is given a GGUF file."""
    file = source.config.gguf
    if file is None:
        return str(located(source.spec.name))
    log.info(
        "In the command, %s stands for the safetensors that %s was made from.",
        _SAFETENSORS,
        file.path.name,
    )
    return str(located(str(file.path))) if engine == "llamacpp" else _SAFETENSORS


def _llama_cpp_commands(model: str, drafter: str | None, flags: list[str], target_file: str) -> str:
    """Two lines: one converts the export to GGUF, and the other serves it."""
    convert = ["python", "convert_hf_to_gguf.py", drafter or model, "--outtype", "bf16"]
    if drafter:
        target_folder = model if Path(model).is_dir() else _SAFETENSORS
        convert += ["--target-model-dir", target_folder, "--outfile", "drafter.gguf"]
    else:
        convert += ["--outfile", "target.gguf"]
    serve = ["llama-server", "-m", target_file, *flags]
    return f"{shlex.join(convert)}\n{shlex.join(serve)}"
