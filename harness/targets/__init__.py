"""Somebody else's batcher: scenarios that try it, a judge, and the smallest case that breaks it."""
