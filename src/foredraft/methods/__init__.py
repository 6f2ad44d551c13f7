"""Drafting methods, a folder each. `registry` is the only module that imports them."""
