"""Mistral Large 3's EAGLE drafter: latent attention layers on the target's final hidden state."""

from foredraft.methods.base import Method
from foredraft.methods.mistral_eagle import formats
from foredraft.methods.mistral_eagle.checkpoint import MistralEagleCheckpoint

__all__ = ["METHOD"]

METHOD = Method(
    name="mistral-eagle", recognizes=formats.recognizes, open=MistralEagleCheckpoint.open
)
