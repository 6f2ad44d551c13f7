import pytest
import torch

from foredraft.kernels.cpu import LEVELS, CpuKernels


@pytest.fixture(params=LEVELS)
def native(request):
    kernels = CpuKernels(LEVELS.index(request.param))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield kernels
    torch.set_num_threads(threads)
