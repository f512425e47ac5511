"""Simulating static against continuous batching for token generation. It needs no model."""
