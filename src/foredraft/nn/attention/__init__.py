"""Attention for fixed-shape steps, padded batches, training and latent KV caches."""
