"""The stored result: its schema, its files and its provenance."""
