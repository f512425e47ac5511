"""Showing a result: its sections, its charts, its `--json` document and its exports."""
