"""Targets that run on transformers' forward pass."""
