"""EAGLE-3: a small decoder that reads several of the target's layers and drafts token by token."""

from foredraft.methods.base import Method
from foredraft.methods.eagle3 import formats
from foredraft.methods.eagle3.checkpoint import Eagle3Checkpoint
from foredraft.methods.eagle3.method_config import Eagle3MethodConfig

__all__ = ["METHOD"]

METHOD = Method(
    name="eagle3",
    recognizes=formats.recognizes,
    open=Eagle3Checkpoint.open,
    method_config=Eagle3MethodConfig,
    architectures=formats.ARCHITECTURES,
)
