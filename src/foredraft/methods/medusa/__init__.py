"""Medusa: a head for each depth, all reading the target's final hidden state."""

from foredraft.methods.base import Method
from foredraft.methods.medusa import formats
from foredraft.methods.medusa.checkpoint import MedusaCheckpoint
from foredraft.methods.medusa.method_config import MedusaMethodConfig

__all__ = ["METHOD"]

METHOD = Method(
    name="medusa",
    recognizes=formats.recognizes,
    open=MedusaCheckpoint.open,
    method_config=MedusaMethodConfig,
)
