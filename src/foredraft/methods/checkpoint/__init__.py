"""Reading and writing a drafter's files: what all methods share."""
