"""DFlash, DSpark and DFlash 2: one pass drafts a block, attending to the target's hidden states."""

from foredraft.methods.base import Method
from foredraft.methods.dflash import formats
from foredraft.methods.dflash.checkpoint import DFlashCheckpoint
from foredraft.methods.dflash.method_config import DFlashMethodConfig
from foredraft.methods.dflash.v2 import formats as v2_formats
from foredraft.methods.dflash.v2.checkpoint import DFlash2Checkpoint
from foredraft.methods.dflash.v2.method_config import DFlash2MethodConfig

__all__ = ["METHOD", "SUCCESSORS"]

METHOD = Method(
    name="dflash",
    recognizes=formats.recognizes,
    open=DFlashCheckpoint.open,
    method_config=DFlashMethodConfig,
    architectures=formats.ARCHITECTURES,
)

SUCCESSORS = [
    Method(
        name="dflash2",
        recognizes=formats.is_dflash2,
        open=DFlash2Checkpoint.open,
        method_config=DFlash2MethodConfig,
        architectures=v2_formats.ARCHITECTURES,
    )
]
