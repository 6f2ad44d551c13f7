"""Python runs this as it starts, if this folder is on PYTHONPATH."""

from simulated_cuda.install import install

install()
