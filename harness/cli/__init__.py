"""The commands. Heavy imports stay inside the commands, so --help is instant."""
