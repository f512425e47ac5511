# ALIAS: this whole file. Use harness.report.outline.page(summary).at(Place.FULL).
from importlib import import_module
from typing import Any


def outline(summary: object, place: str = "FULL") -> Any:
    module = import_module("harness.report.outline")
    return module.page(summary).at(module.Place[place])
