"""Scoring retrieval under each policy and each change of contract: `--retrieval`."""
