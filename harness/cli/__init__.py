"""One short file a command. Heavy imports stay inside the commands, so --help is instant."""
