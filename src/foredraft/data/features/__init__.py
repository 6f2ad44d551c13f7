"""The target's hidden states for training: stored, dumped by other tools, or streamed."""
