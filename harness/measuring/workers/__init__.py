"""Workers that run batches on a real engine, each in a process of its own."""
