"""Training a drafter: what all methods share."""
