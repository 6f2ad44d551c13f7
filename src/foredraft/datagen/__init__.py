"""Making training data: the target's answers, and their hidden states."""
