"""GGUF files as targets: finding and parsing them, and reading them as transformers' models."""
