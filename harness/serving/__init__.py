"""Running a policy for live callers: `Batcher`, the server and `embed`."""
