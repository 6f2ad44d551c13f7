"""The decoding step in fixed shapes, so that it can be captured as a CUDA graph."""
