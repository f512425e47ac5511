"""`python -m harness` is the `batch-budget` command."""

from harness.cli.app import main

main()
