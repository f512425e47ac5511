"""The figures of a trial: pure functions of its record."""
