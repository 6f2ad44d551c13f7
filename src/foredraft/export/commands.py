"""The command with which each engine serves a package."""

import shlex
from pathlib import Path

import yaml

from foredraft.core.files import located
from foredraft.methods.checkpoint.drafter_checkpoint import Package
from foredraft.methods.checkpoint.serving import TRTLLM_FILE, engine_flags, trtllm_config


def write(
    engine: str, method: str, package: Package, target: str, partial: Path, folder: Path
) -> str:
    """Put any file that the command names into `partial`, which is to become `folder`."""
    out = str(folder.resolve())
    model, drafter = (out, None) if package.in_target else (str(located(target)), out)
    if engine == "speculators":  # its files name the target
        return shlex.join(["vllm", "serve", out])
    if engine == "trtllm":
        config = trtllm_config(method, package.depth, drafter) | package.trtllm
        text = yaml.safe_dump({"speculative_config": config}, sort_keys=False)
        (partial / TRTLLM_FILE).write_text(text, encoding="utf-8")
        return shlex.join(["trtllm-serve", model, "--config", f"{out}/{TRTLLM_FILE}"])
    flags = engine_flags(engine, method, package.depth, drafter)
    if engine == "vllm":
        return shlex.join(["vllm", "serve", model, *flags])
    if engine == "sglang":
        return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", model, *flags])

    convert = ["python", "convert_hf_to_gguf.py", out, "--outtype", "bf16"]
    if drafter:
        convert += ["--target-model-dir", model if Path(model).is_dir() else "TARGET_FOLDER"]
    convert += ["--outfile", "drafter.gguf" if drafter else "target.gguf"]
    return f"{shlex.join(convert)}\n{shlex.join(['llama-server', '-m', 'target.gguf', *flags])}"
