"""Drafting with a smaller model of the same vocabulary, which vLLM calls a draft model."""

from foredraft.methods.assistant.drafter import AssistantOptions, SavedAssistant, recognizes
from foredraft.methods.base import Method

__all__ = ["METHOD"]

METHOD = Method(
    name="assistant", recognizes=recognizes, open=SavedAssistant, options=AssistantOptions
)
