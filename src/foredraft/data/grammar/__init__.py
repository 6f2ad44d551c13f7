"""Constrained decoding, on llguidance: from a schema or a tool to the tokens that may come next."""
