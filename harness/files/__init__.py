"""Reading and writing users' files: encodings, TOML, atomic writes, built-in names."""
