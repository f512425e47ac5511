"""The HTTP server of `serve`, on top of a batcher."""
