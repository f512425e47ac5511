"""Requests, policies, the scheduler and its loop. Nothing here knows a model or a real clock."""
