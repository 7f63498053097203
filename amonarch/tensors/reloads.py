"""Has the workers reload the modules that the controller reloads.

A function of an importable module is pickled by name, so a worker would keep running the old one.
"""

from __future__ import annotations

import importlib
import logging
import pickle
import sys
import threading
from typing import Any

_log = logging.getLogger("amonarch")
# A worker runs on these, and would not survive their reloading.
_NEVER = {"__main__", "amonarch", "numpy", "torch", *sys.stdlib_module_names}

#: For each module, the number of its latest reload.
_reloaded: dict[str, int] = {}
_imported: set[str] = set()


def note(module: str) -> None:
    if module.partition(".")[0] not in _NEVER:
        _reloaded[module] = max(_reloaded.values(), default=0) + 1


class _Watcher:
    """An import finder that finds nothing. Every reload asks it, so calls need not poll."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if target is not None or (name in _imported and name not in sys.modules):
            _imported.discard(name)
            note(name)


def watch() -> None:
    """Called when workers get a function, for which they may import what we have imported."""
    _imported.update(list(sys.modules))
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def up_to_date(function: bytes) -> bytes:
    """The pickled function, made to catch up with our reloads when it is unpickled."""
    return pickle.dumps(_AfterReloads(function)) if _reloaded else function


class _AfterReloads:
    def __init__(self, function: bytes) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (dict(_reloaded), self._function)


_done_here: dict[str, int] = {}
_reloading = threading.RLock()


def _load(reloaded: dict[str, int], function: bytes) -> Any:
    """Runs on a worker."""
    with _reloading:
        for name in sorted(reloaded, key=reloaded.__getitem__):
            if _done_here.get(name, 0) < reloaded[name]:
                _done_here[name] = reloaded[name]
                try:
                    if name in sys.modules:
                        importlib.reload(sys.modules[name])
                except Exception as error:
                    _log.warning("could not reload %s, so its old code will run: %r", name, error)
    return pickle.loads(function)
