"""Texts in, vectors out, with no clock to meet."""
