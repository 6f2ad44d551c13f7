"""Building blocks that targets and drafters share."""
