"""A `cuda` device for a CPU-only build of torch, whose tensors keep their values on the CPU.

| File | Job |
|---|---|
| `plugin.py` | Runs pytest on the device: `pytest -p simulated_cuda.plugin` |
| `install.py` | Gives a process the device. `startup/` does so for the processes that it starts |
| `shim.py`, `shim.cpp` | What torch's C++ core needs before it accepts the device's name |
| `runtime.py` | The functions of `torch.cuda` |
| `tensor.py` | Tensors on the device, and how an op runs on them |
| `arguments.py` | Finding the tensors of a call |
| `rules.py` | Which calls CUDA refuses, and which make the host wait for the device |
| `syncs.py` | The record of those waits |
| `graphs.py` | Capture and replay |
| `launch.py` | Running a kernel that is no torch op |
| `checks/` | Tests that need the simulator, and that only `plugin.py` collects |

This file imports nothing, since the shim must be loaded before torch.
"""
