"""Every batcher of the zoos, by name. `--function` with this file and a name makes a new one."""

from importlib.util import module_from_spec

from tests.tools.blackbox import batchers
from tests.zoo import correct, faulty, reported

_KINDS = {
    "correct": (*batchers.CORRECT, *correct.BATCHERS.values()),
    "faulty": (*batchers.FAULTY, *faulty.BATCHERS.values()),
}
_CLASSES = {kind.__name__: kind for kinds in _KINDS.values() for kind in kinds}
CORRECT = (*(kind.__name__ for kind in _KINDS["correct"]), *reported.CORRECT)
FAULTY = (*(kind.__name__ for kind in _KINDS["faulty"]), *reported.FAULTY)
REFUSALS = {"ShedsLoad": ["Overloaded"], **reported.REFUSALS}
NOT_OVER_HTTP = {"ReusesItsBuffer", "RingBufferViews", "shared_vector"}
"""A reply is a copy."""
NEED_A_REFERENCE = {"CachesByLowerCase": batchers.alone, "CachesItsSwaps": batchers.alone}
"""A server cannot be started afresh from outside, so its cache agrees with itself for ever."""


def __getattr__(name):
    if name in _CLASSES:
        return _CLASSES[name]().embed
    if name not in CORRECT + FAULTY:
        raise AttributeError(name)
    reported.__spec__.loader.exec_module(fresh := module_from_spec(reported.__spec__))
    return getattr(fresh, name)
