"""A whole step in fixed shapes, with one transfer each way, so that a GPU can replay it."""
