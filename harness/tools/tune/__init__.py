"""Choosing a policy, workers and threads, and promising a rate."""
