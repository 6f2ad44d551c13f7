"""Decoding: the loop, and the choice of what it verifies."""
