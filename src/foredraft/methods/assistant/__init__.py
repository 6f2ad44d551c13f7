"""A smaller language model with the same vocabulary, as the drafter."""

from foredraft.methods.assistant.drafter import SavedAssistant, recognizes
from foredraft.methods.base import Method

__all__ = ["METHOD"]

METHOD = Method("assistant", recognizes, SavedAssistant)
