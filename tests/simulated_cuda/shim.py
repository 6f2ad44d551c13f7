"""Builds `shim.cpp` against the installed torch, and loads it. Nothing here imports torch."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
BUILD_FOLDER = Path(__file__).parents[2] / "build/simulated_cuda"
NEEDS_CPU_BUILD = "the simulator needs a CPU-only build of torch"


def torch_is_cpu_only() -> bool:
    """Any other build has the objects of `shim.cpp` already, and refuses a second pair."""
    libraries = _torch_folder() / "lib"
    return not any(libraries.glob("*c10_cuda*")) and not any(libraries.glob("*c10_hip*"))


def load_shim() -> None:
    if not torch_is_cpu_only():
        raise RuntimeError(NEEDS_CPU_BUILD)
    if "torch" in sys.modules:
        raise RuntimeError("load the simulator before torch, which looks for CUDA only once")
    library = BUILD_FOLDER / f"shim-{_build_digest()}.so"
    if not library.exists():
        _build(library)
    ctypes.CDLL(str(library))


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def _build_digest() -> str:
    """It changes with the source, and with the torch that the library is linked to."""
    inputs = [SOURCE.read_text(), importlib.metadata.version("torch"), str(_torch_folder())]
    return hashlib.sha256("\n".join(inputs).encode()).hexdigest()[:16]


def _build(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    headers = _torch_folder() / "include"
    libraries = _torch_folder() / "lib"
    compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{headers}"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    library.parent.mkdir(parents=True, exist_ok=True)
    # It is moved into place whole, since another process may be about to load it.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, library.name)
        try:
            subprocess.run([*compiler, *compiling, SOURCE, *linking, "-o", output], check=True)
        except FileNotFoundError:
            raise RuntimeError("the simulator needs a C++ compiler; set CXX to one") from None
        output.replace(library)
