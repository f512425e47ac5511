from tests.targets.quick import only  # noqa: F401
