"""DFlash and DSpark: a block of guesses in one pass, attending to the target's features."""

from foredraft.methods.dflash import formats
from foredraft.methods.dflash.recipe import DFlashRecipe
from foredraft.methods.dflash.saved import SavedDFlash
from foredraft.methods.interface import Method

__all__ = ["METHOD"]

METHOD = Method(
    "dflash",
    formats.recognizes,
    SavedDFlash.open,
    DFlashRecipe,
    architectures=formats.ARCHITECTURES,
)
