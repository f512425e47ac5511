"""Metrics, checks, statistics and verdicts: pure functions of records."""
