"""Our own decoder: the fastest tier."""
