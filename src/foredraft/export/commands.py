"""The command with which each engine serves a package."""

import json
import shlex
from pathlib import Path

import yaml

from foredraft.core.files import located
from foredraft.methods.network import TRTLLM_FILE, Package

_TRTLLM = {"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark", "mtp": "MTP"}


def write(engine: str, package: Package, target: str, partial: Path, folder: Path) -> str:
    """Put any file that the command names into `partial`, which is to become `folder`."""
    method, depth, out = package.engine_method, package.depth, str(folder.resolve())
    inside = package.in_target
    model = out if inside else str(located(target))
    if engine == "speculators":  # its files name the target
        return shlex.join(["vllm", "serve", out])
    if engine == "vllm":
        config = {"method": method, "num_speculative_tokens": depth}
        text = json.dumps(config | ({} if inside else {"model": out}))
        return shlex.join(["vllm", "serve", model, "--speculative-config", text])
    if engine == "trtllm":
        config = {"decoding_type": _TRTLLM[method], "max_draft_len": depth, **package.trtllm}
        config |= {} if inside else {"speculative_model": out}
        text = yaml.safe_dump({"speculative_config": config}, sort_keys=False)
        (partial / TRTLLM_FILE).write_text(text, encoding="utf-8")
        return shlex.join(["trtllm-serve", model, "--config", f"{out}/{TRTLLM_FILE}"])
    if engine == "sglang":
        flags = {"algorithm": "NEXTN" if inside else method.upper()}
        flags |= {} if inside else {"draft-model-path": out}
        if method in ("eagle3", "mtp"):
            flags |= {
                "num-steps": str(depth),
                "eagle-topk": "1",
                "num-draft-tokens": str(depth + 1),
            }
        words = (word for name, value in flags.items() for word in (f"--speculative-{name}", value))
        return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", model, *words])

    convert = ["python", "convert_hf_to_gguf.py", out, "--outtype", "bf16"]
    serve = ["llama-server", "-m", "target.gguf", "--spec-type", f"draft-{method}"]
    if inside:
        convert += ["--outfile", "target.gguf"]
    else:
        local = model if Path(model).is_dir() else "TARGET_FOLDER"
        convert += ["--target-model-dir", local, "--outfile", "drafter.gguf"]
        serve += ["-md", "drafter.gguf"]
    return f"{shlex.join(convert)}\n{shlex.join([*serve, '--spec-draft-n-max', str(depth)])}"
