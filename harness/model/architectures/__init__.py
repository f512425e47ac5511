"""One description for each architecture, from which all of its graphs are written.

To add one, write a subclass of `Config`, and list its model types in `registry.py`.
"""
