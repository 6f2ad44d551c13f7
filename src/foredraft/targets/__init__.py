"""The target: the model whose output we want. It is never modified.

`source.py` opens one, `tiers.py` chooses what runs it, and `interface.py` is all that the engine
and the methods see of it. `native/` is our own decoder, and `hf/` runs transformers' models.
"""
