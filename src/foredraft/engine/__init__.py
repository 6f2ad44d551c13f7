"""Decoding: scheduling, the KV cache, drafting and verification. Start at `core.py`."""
