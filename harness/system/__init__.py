"""Plumbing that every other package uses: errors, files, CPUs and child processes."""
