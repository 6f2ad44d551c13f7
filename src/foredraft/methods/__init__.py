"""Drafting methods, one folder each. `registry` is the only module that imports them.

`base` has the interfaces that a method implements. `checkpoint`, `training` and `recurrent` hold
the code that several methods share.
"""
