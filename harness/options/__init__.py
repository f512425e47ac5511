"""What can be asked of a command or a `Batcher`. It stays light, since `--help` reads it."""
