"""EAGLE-3: a small decoder that reads several of the target's layers and drafts token by token."""

from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.recipe import Eagle3Recipe
from foredraft.methods.eagle3.saved import SavedEagle3
from foredraft.methods.interface import Method

__all__ = ["METHOD"]

METHOD = Method(
    "eagle3",
    formats.recognizes,
    SavedEagle3.open,
    Eagle3Recipe,
    architectures=formats.ARCHITECTURES,
)
