"""Reading a request log as a trace: `trace import`."""
