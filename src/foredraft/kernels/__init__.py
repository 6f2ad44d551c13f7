"""The hot ops, behind one interface: `torch_ops` for any device, and `cpu` in C for CPUs."""
