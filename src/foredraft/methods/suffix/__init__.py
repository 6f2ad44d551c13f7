"""Guess that the text goes on as it did the last time that it looked like this."""

from foredraft.methods.suffix.drafter import SuffixLookup
from foredraft.methods.suffix.pool import Pool

__all__ = ["Pool", "SuffixLookup"]
