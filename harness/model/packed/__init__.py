"""The packed graph: deriving it from a model, and caching it."""
