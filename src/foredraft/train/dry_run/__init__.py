"""`train --dry-run`: what a run will need, found without writing or downloading any weights.

`run.py` adds up the costs of a token and of a record. They come from `timed.py` where the target is
small and at hand, and otherwise from `modelled.py`, which needs only the target's config.
"""
