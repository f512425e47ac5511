"""Batchers that a model wrote with no sight of the scenarios of `verify`."""
