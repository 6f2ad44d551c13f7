"""Install vLLM, SGLang, speculators and llama.cpp, and have their own code judge our exports.

    python benchmarks/engine_check.py build/engines [PYTEST_ARGUMENTS]

Each gets a throwaway environment in that folder. The wheels go in without their dependencies, most
of which are CUDA's, and see this environment's torch. The checks are in tests/peers/engines.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

CHECKS = Path(__file__).parents[1] / "tests" / "peers" / "engines"
_GRAMMARS = "apache-tvm-ffi==0.1.11 xgrammar==0.2.9"
_SHARED = "aiohttp blake3 einops jsonschema loguru meteorjson msgspec partial-json-parser pybase64"
_SHARED += " pyzmq sentencepiece setproctitle tiktoken uvloop"
# For each engine: the packages that go in alone, and those that go in with their dependencies.
ENVIRONMENTS = {
    "vllm": (
        f"vllm==0.36.0 compressed-tensors==0.20.1 {_GRAMMARS}",
        f"{_SHARED} cachetools cbor2 cloudpickle mistral_common oss-harmony py-cpuinfo",
    ),
    "sglang": (
        f"sglang==1.0.1 compressed-tensors==0.18.0 {_GRAMMARS}",
        f"{_SHARED} transformers==5.19.0 IPython orjson",
    ),
    "speculators": (
        "speculators==0.9.0 hs-connectors==0.9.0",
        "transformers==5.19.0 aiohttp loguru pydantic-settings",
    ),
}
LLAMA_CPP = "FOREDRAFT_LLAMA_SPECULATIVE"


def install(folder: Path, alone: str, with_dependencies: str) -> None:
    """Make the environment, unless it has been made with the same packages."""
    record = folder / "installed.txt"
    wanted = f"{alone}\n{with_dependencies}\n"
    if record.exists() and record.read_text() == wanted:
        return
    print(f"Installing {alone.split()[0]} in {folder}", file=sys.stderr)
    venv.create(folder, clear=record.exists(), symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "project.pth").write_text("\n".join(site.getsitepackages()))
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, "--no-compile", *with_dependencies.split()], check=True)
    subprocess.run([*pip, "--no-compile", "--no-deps", *alone.split()], check=True)
    record.write_text(wanted)


def llama_cpp(folder: Path) -> str | None:
    """The program that the variable names, or else conda-forge's, if that can run our drafters."""
    if os.environ.get(LLAMA_CPP):
        return os.environ[LLAMA_CPP]
    program = folder / "bin" / "llama-speculative-simple"
    if not program.exists():
        if shutil.which("micromamba") is None:
            print(f"llama.cpp is skipped: install micromamba, or set {LLAMA_CPP}.", file=sys.stderr)
            return None
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder]
        subprocess.run([*create, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    if "draft-dflash" in usage:
        return str(program)
    print(
        "llama.cpp is skipped: conda-forge's is older than its EAGLE-3 and DFlash. Build its "
        f"llama-speculative-simple, and set {LLAMA_CPP}.",
        file=sys.stderr,
    )
    return None


def main() -> int:
    root = Path(sys.argv[1]).resolve()
    for engine, packages in ENVIRONMENTS.items():
        install(root / engine, *packages)
    variables = {"FOREDRAFT_ENGINES": str(root), LLAMA_CPP: llama_cpp(root / "llamacpp") or ""}
    command = [sys.executable, "-m", "pytest", CHECKS, *sys.argv[2:]]
    return subprocess.run(command, env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(main())
