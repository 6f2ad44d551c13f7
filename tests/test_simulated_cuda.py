"""The quick part of `make gpu-sim`, in a process of its own, since the device cannot be removed."""

import subprocess
import sys
from pathlib import Path

import pytest
from simulated_cuda import shim

ROOT = Path(__file__).parents[1]
QUICK_TESTS = [
    "tests/simulated_cuda/checks",
    "tests/targets/test_native.py::test_logits_match_on_a_gpu[qwen3]",
    "tests/targets/test_loading.py::test_a_gpu_groups_experts_only_if_their_rows_are_aligned",
]


@pytest.mark.skipif(not shim.torch_is_cpu_only(), reason=shim.NEEDS_CPU_BUILD)
def test_the_quick_tests_pass_on_the_simulated_device(tmp_path):
    options = ["-p", "simulated_cuda.plugin", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    command = [sys.executable, "-m", "pytest", *options, "--verbose", "--tb=short", *QUICK_TESTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # A GPU test is skipped where it finds no device, and pytest passes a folder that has no tests.
    assert "SKIPPED" not in done.stdout
    assert "check_graph_step.py" in done.stdout
