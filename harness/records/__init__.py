"""The stored result: its schema, versions, reading and writing."""
