"""Speculation: building draft trees, and accepting their tokens."""
