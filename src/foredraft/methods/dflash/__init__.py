"""DFlash and DSpark: a block of guesses in one pass, attending to the target's features."""

from foredraft.methods.base import Method
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.checkpoint import DFlashCheckpoint
from foredraft.methods.dflash.method_config import DFlashMethodConfig

__all__ = ["METHOD"]

METHOD = Method(
    "dflash",
    formats.recognizes,
    DFlashCheckpoint.open,
    DFlashMethodConfig,
    architectures=formats.ARCHITECTURES,
)
