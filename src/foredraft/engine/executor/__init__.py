"""The two ways to run a scheduled batch: eagerly, or as a CUDA graph."""
