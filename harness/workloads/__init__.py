"""The trace format, generators, importers and text corpora."""
