"""What runs a model's batches.

To add an engine, write a file with a subclass of `Engine`, and name it in `registry.py`.
"""
