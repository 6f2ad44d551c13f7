"""The hf_paged and hf_sequential tiers, which run on transformers' forward pass."""
