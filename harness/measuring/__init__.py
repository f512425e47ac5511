"""Running policies on a trace, and judging them: `reproduce`, `run` and `verify --policy`."""
