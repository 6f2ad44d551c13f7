"""A pytest plugin that runs the GPU tests on the simulated device, and adds those in `checks/`."""

import pytest

from simulated_cuda.install import install, install_in_child_processes

# By test function, the reason to skip it.
CANNOT_BE_SIMULATED = {"test_compiled_graphs": "Inductor writes code for a real GPU"}

# This is done at import, since the conftest files import torch before `pytest_configure` runs.
install()
install_in_child_processes()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("python_files", "check_*.py")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if reason := CANNOT_BE_SIMULATED.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))
