"""The training code that the methods share: losses, layer sizes and the draft vocabulary."""
