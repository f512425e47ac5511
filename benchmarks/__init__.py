"""Run each from the top of the checkout, as in `python -m benchmarks.peers`."""
