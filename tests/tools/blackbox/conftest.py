from tests.tools.blackbox.quick import only  # noqa: F401
