"""Batchers that a model wrote with no sight of the cases of `verify`."""
