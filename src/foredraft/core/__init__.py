"""The words that every other package shares: trees, spans, sampling, options and errors."""
