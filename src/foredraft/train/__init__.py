"""Making a drafter: the target writes the data, and the drafter learns from its features."""
