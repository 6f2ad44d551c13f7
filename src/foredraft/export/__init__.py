"""Exporting a drafter: to a serving engine's layout, to `torch.export`, or to transformers."""
