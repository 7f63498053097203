"""Notes the modules that the controller reloads, so that the workers can reload them too.

A function of an importable module is pickled by name, so a worker would keep running the old one.
"""

from __future__ import annotations

import sys

# A worker runs on these, and would not survive their reloading.
_NEVER = {"__main__", "amonarch", "numpy", "torch", *sys.stdlib_module_names}

_reloaded: dict[str, int] = {}
_imported: set[str] = set()


def note(module: str) -> None:
    if module.partition(".")[0] not in _NEVER:
        number = max(_reloaded.values(), default=0) + 1
        _reloaded.pop(module, None)
        _reloaded[module] = number


def so_far() -> tuple[tuple[str, int], ...]:
    """Each module with the number of its latest reload, in that order."""
    return tuple(_reloaded.items())


class _Watcher:
    """An import finder that finds nothing. Every reload asks it, so calls need not poll."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if target is not None or (name in _imported and name not in sys.modules):
            _imported.discard(name)
            note(name)


def watch() -> None:
    """Called when workers get a function or a recording, which may rest on what is imported."""
    _imported.update(list(sys.modules))
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
