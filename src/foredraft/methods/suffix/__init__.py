"""Suffix decoding: find the text's ending earlier in the text, and draft what followed it there.

It is prompt lookup, or n-gram drafting, with no limit on n.
"""

from foredraft.methods.suffix.drafter import SuffixLookup
from foredraft.methods.suffix.pool import Pool

__all__ = ["Pool", "SuffixLookup"]
