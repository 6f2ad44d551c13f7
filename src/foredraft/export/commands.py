"""The shell command with which each engine serves an exported drafter."""

import logging
import shlex
from pathlib import Path

from foredraft.core.files import located
from foredraft.methods.checkpoint.drafter_checkpoint import Package
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.serving import TRTLLM_FILE, engine_flags, write_trtllm_file
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

_SAFETENSORS = "TARGET_FOLDER"  # the user puts the folder of the target's safetensors in its place
_TARGET_FILE = "target.gguf"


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

    drafter = None if package.in_target else out
    if engine == "llamacpp":
        flags = engine_flags(engine, method, package.depth, drafter and f"{drafter}/{GGUF_FILE}")
        return _llama_cpp_commands(source, out, package, flags)

    model = out if package.in_target else _safetensors_of(source)
    if engine == "trtllm":
        write_trtllm_file(staging, method, package.depth, drafter, package.trtllm)
        return shlex.join(["trtllm-serve", model, "--config", f"{out}/{TRTLLM_FILE}"])
    flags = engine_flags(engine, method, package.depth, drafter)
    if engine == "vllm":
        return shlex.join(["vllm", "serve", model, *flags])
    return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", model, *flags])


def converting_command(source: TargetSource, folder: Path) -> str:
    """The command with which llama.cpp's converter makes the GGUF file of an exported drafter."""
    model = _safetensors_of(source)
    out = folder.resolve()
    command = ["python", "convert_hf_to_gguf.py", str(out), "--outtype", "bf16"]
    command += ["--target-model-dir", model if Path(model).is_dir() else _SAFETENSORS]
    return shlex.join([*command, "--outfile", str(out / GGUF_FILE)])


def _safetensors_of(source: TargetSource) -> str:
    """What the command calls the target, for an engine that reads no GGUF file."""
    file = source.config.gguf
    if file is None:
        return str(located(source.spec.name))
    log.info(
        "In the command, %s stands for the safetensors that %s was made from.",
        _SAFETENSORS,
        file.path.name,
    )
    return _SAFETENSORS


def _llama_cpp_commands(source: TargetSource, out: str, package: Package, flags: list[str]) -> str:
    """The line that serves it, after one that converts the target if that is no GGUF file yet."""
    file = source.config.gguf
    if file and not package.in_target:
        return shlex.join(["llama-server", "-m", str(located(str(file.path))), *flags])
    model = out if package.in_target else str(located(source.spec.name))
    convert = ["python", "convert_hf_to_gguf.py", model, "--outfile", _TARGET_FILE]
    if not package.in_target and not Path(model).is_dir():  # it is a hub id
        convert.append("--remote")
    serve = ["llama-server", "-m", _TARGET_FILE, *flags]
    return f"{shlex.join(convert)}\n{shlex.join(serve)}"
