"""Trying a policy out, with no model."""
