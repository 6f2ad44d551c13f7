"""Gemma 4's assistant: layers with only queries, which attend to the target's own KV cache."""

from foredraft.methods.base import Method
from foredraft.methods.gemma_assistant import formats
from foredraft.methods.gemma_assistant.checkpoint import AssistantCheckpoint

__all__ = ["METHOD"]

METHOD = Method(
    name="gemma4-assistant", recognizes=formats.recognizes, open=AssistantCheckpoint.open
)
