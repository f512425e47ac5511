"""Trying every combination of some values: `--vary`."""
