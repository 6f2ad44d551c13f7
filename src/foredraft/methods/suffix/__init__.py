"""Guess that the text goes on as it did the last time that it looked like this."""

from foredraft.methods.suffix.drafter import SuffixLookup

__all__ = ["SuffixLookup"]
