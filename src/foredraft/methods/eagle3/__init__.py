"""EAGLE-3: a small decoder that reads several of the target's layers and drafts token by token."""

from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.drafter import SavedEagle3
from foredraft.methods.eagle3.recipe import Eagle3Recipe
from foredraft.methods.interface import Recipe

__all__ = ["METHOD"]


class _Eagle3Method:
    name = "eagle3"
    recipe: type[Recipe] = Eagle3Recipe
    recognizes = staticmethod(formats.recognizes)
    open = SavedEagle3


METHOD = _Eagle3Method()
