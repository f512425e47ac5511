"""Verifying and measuring somebody else's batcher: a function or a URL."""
