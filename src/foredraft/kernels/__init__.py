"""The hot ops, twice: `twin` in PyTorch for any device, and `native` in C for CPUs."""
