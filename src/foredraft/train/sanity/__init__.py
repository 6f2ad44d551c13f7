"""The check that hidden states made elsewhere are what they claim to be."""
