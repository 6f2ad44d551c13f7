"""Handing a drafter to other programs."""
