"""The model whose output we want. It is never modified."""
