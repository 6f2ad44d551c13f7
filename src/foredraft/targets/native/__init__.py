"""The native tier: our own decoder, which is the fastest."""
