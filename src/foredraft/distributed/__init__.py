"""Process groups and the device mesh, for runs under torchrun."""
