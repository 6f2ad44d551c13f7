"""A pytest plugin that runs the GPU tests on the simulated device, and adds those in `checks/`."""

import pytest

from simulated_cuda.install import install, install_in_child_processes

# By test function, the reason to skip it.
CANNOT_BE_SIMULATED = {
    "test_compiled_graphs": "Inductor writes code for a real GPU",
    "test_the_kernels_on_a_gpu": "Inductor writes code for a real GPU",
    "test_a_step_on_a_gpu_never_waits": "it needs CUDA's own check for syncs",
    "test_a_pass_in_bf16_at_real_sizes": "the interpreter's bf16 is wrong",
    "test_long_batches_keep_the_cpus_tokens_and_acceptance": "the interpreter is too slow",
}

# This is done at import, since the conftest files import torch before `pytest_configure` runs.
install()
install_in_child_processes()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("python_files", "check_*.py")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if reason := CANNOT_BE_SIMULATED.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))
