"""The kernels are imported late, since `make gpu-check` loads this file where none are built."""

import pytest
import torch


def pytest_generate_tests(metafunc):
    if "native" in metafunc.fixturenames:
        from foredraft.kernels.cpu import LEVELS

        metafunc.parametrize("native", range(len(LEVELS)), ids=LEVELS, indirect=True)


@pytest.fixture
def native(request):
    """The C kernels, for each instruction set that this processor has."""
    from foredraft.kernels.cpu import CpuKernels

    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield CpuKernels(request.param)
    torch.set_num_threads(threads)
