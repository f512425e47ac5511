"""Terminal tables, charts and exports: pure functions of a stored result."""
