"""Telling whether a folder on disk holds the work that these inputs would give."""
