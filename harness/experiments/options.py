from harness.options.checks import SHARE
from harness.options.declared import Options
from harness.options.option import accepted

__all__ = ["Options", "share"]  # ALIAS


def share(name: str, given: str) -> float:
    return float(accepted(f"--{name}", SHARE, given))
