"""DFlash and DSpark: one pass drafts a block of tokens, attending to the target's hidden states."""

from foredraft.methods.base import Method
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.checkpoint import DFlashCheckpoint
from foredraft.methods.dflash.method_config import DFlashMethodConfig

__all__ = ["METHOD"]

METHOD = Method(
    name="dflash",
    recognizes=formats.recognizes,
    open=DFlashCheckpoint.open,
    method_config=DFlashMethodConfig,
    architectures=formats.ARCHITECTURES,
)
