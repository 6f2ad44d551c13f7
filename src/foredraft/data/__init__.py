"""Data files, chat templates, stored hidden states, and a client for a remote server."""
