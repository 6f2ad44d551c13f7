import importlib.util

import pytest
import torch

from foredraft import ForedraftError
from foredraft.kernels.choose import choose_kernels


def test_an_install_without_the_extension_says_so(monkeypatch, caplog):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    kernels = choose_kernels(torch.device("cpu"), torch.bfloat16)
    assert kernels.name.startswith("PyTorch") and kernels.dtype == torch.float32
    assert "not built" in caplog.text
    with pytest.raises(ForedraftError, match="C compiler"):
        choose_kernels(torch.device("cpu"), torch.bfloat16, "portable")
