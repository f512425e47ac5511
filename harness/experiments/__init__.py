"""Fresh-process trials, their provenance, and searches over them."""
