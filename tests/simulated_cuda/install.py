"""Gives this process the simulated device, for the rest of its life."""

import functools
import os
from pathlib import Path

from simulated_cuda.shim import load_shim

PACKAGE = Path(__file__).parent


@functools.cache  # a worker of pytest-xdist gets here at start-up, and again through the plugin
def install() -> None:
    load_shim()
    # These import torch, which must come after the shim.
    from simulated_cuda.runtime import replace_cuda_runtime
    from simulated_cuda.tensor import register_factories
    from simulated_cuda.triton_kernels import replace_compiled_kernels

    register_factories()
    replace_cuda_runtime()
    replace_compiled_kernels()


def install_in_child_processes() -> None:
    """Makes every Python that this process starts run `startup/sitecustomize.py`."""
    folders = [str(PACKAGE / "startup"), str(PACKAGE.parent)]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
