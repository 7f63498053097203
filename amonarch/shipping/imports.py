"""Takes the baseline of each of the user's modules at the moment when its import ends."""

from __future__ import annotations

import contextlib
import dis
import itertools
import linecache
import re
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from amonarch.protocol.shipments import Address, Binding, Holder, Prelude
from amonarch.shipping import opaque
from amonarch.shipping.baselines import Baseline, Survey, imported, latest
from amonarch.shipping.plain_values import ABSENT, BUFFERS, CODE_TYPES, SEQUENCES
from amonarch.shipping.user_code import is_library, is_users, is_users_spec

#: Held while baselines are read or changed.
lock = threading.RLock()


class _Import(NamedTuple):
    """An import, with those that it set off. `bindings` are the changes that they could read."""

    number: int
    uses: set[str]
    bindings: dict[Address, Binding]


_baselines: dict[str, Baseline] = {}
_imports: dict[str, _Import] = {}
_running: dict[int, _Import] = {}
_numbers = itertools.count()


def baseline_of(name: str) -> Baseline:
    known = _baselines.get(name)
    if known is None or known.value is not sys.modules[name]:
        _adopt([name])
    return _baselines[name]


def preludes(modules: Sequence[str]) -> Iterator[Prelude]:
    """What a worker needs in order to import these as the controller did, oldest first."""
    changed = {holder.module for holder in latest}
    for name in sorted(filter(_imports.__contains__, modules), key=lambda n: _imports[n].number):
        _, uses, bindings = _imports[name]
        if uses := (uses & changed) - {name}:
            yield Prelude(Holder(name), frozenset(uses), tuple(bindings.values()))


def _note(name: str, before: Mapping[str, object] = {}) -> None:
    """`before` has the variables that the module had before it ran, as in a reload."""
    # An import must not fail for our sake. A call that needs the module will try again.
    with lock, contextlib.suppress(Exception):
        module, old = sys.modules[name], _baselines.get(name)
        now, changed = vars(module), []
        if old is not None:
            kept = [key for key in before if now.get(key, ABSENT) is before[key]]
            changed = [key for key in kept if old.entries.get(key, ABSENT) is not before[key]]
            # Other modules may still hold the old objects, which their names no longer lead to.
            for key, part in old.parts.items():
                if part.holder == old.holder and not (key in kept or callable(part.value)):
                    _doubt(part)
        _baselines[name] = Baseline(module, Holder(name)).note(imported, but=changed)


def _begin(name: str, file: str | None, group: _Import) -> None:
    """`config.SCALE = 6; import model` may leave a 6 in `model`, which looks unchanged there."""
    _imports[name] = group
    group.uses.add(name)
    with contextlib.suppress(OSError):
        _use(Path(file or "").read_text(errors="replace"), group)


def _use(source: str, group: _Import) -> None:
    words = set(re.findall(r"\w+", source))
    for name in [name for name in _baselines if name.rpartition(".")[2] in words]:
        if name not in _imports:  # it was imported before amonarch
            _begin(name, vars(_baselines[name].value).get("__file__"), group)
        for used in _imports[name].uses - group.uses:
            group.uses.add(used)
            if used in _baselines:
                group.bindings.update(Survey(_baselines[used]).bindings)


def _new_import() -> _Import:
    return _Import(next(_numbers), set(), {})


class _NotingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: types.ModuleType) -> None:
        assert self._loader is not None
        self._spec.loader = module.__loader__ = self._loader
        before = dict(vars(module))
        outer = _running.get(thread := threading.get_ident())
        group = _running[thread] = outer or _new_import()
        try:
            with lock, contextlib.suppress(Exception):
                _begin(self._spec.name, self._spec.origin, group)
            self._loader.exec_module(module)
        finally:
            if outer is None:
                del _running[thread]
        _note(self._spec.name, before)


class _NotingFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if opaque.in_worker:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module") and is_users_spec(name, spec):
                    vars(spec)["loader"] = _NotingLoader(spec)
                return spec
        return None


class _NotingSpec(ModuleSpec):
    """For a module that is importing amonarch. Python clears this flag when the module has run."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing":
            object.__setattr__(self, "__class__", ModuleSpec)
            _note(self.name)
            _use(self.name, _new_import())


def watch() -> None:
    sys.meta_path.insert(0, _NotingFinder)
    finished = []
    for name in filter(is_users, list(sys.modules)):
        spec = sys.modules[name].__spec__
        if type(spec) is ModuleSpec and getattr(spec, "_initializing", False):
            spec.__class__ = _NotingSpec
        else:
            finished.append(name)
    if finished:
        _adopt(finished)


def _adopt(names: Sequence[str]) -> None:
    """For modules whose import we missed. What the code that has run since wrote to is changed."""
    for name in names:
        _baselines[name] = Baseline(sys.modules[name], Holder(name)).note(imported)
    for origin, code, variables, end in _code_so_far(names):
        others = [_baselines[name] for name in names if name != origin]
        if others:
            _doubt_writes(code, variables, end, others, set())
    for name in names:
        _imports.setdefault(name, _Import(-1, set(names), {}))


def _code_so_far(modules: Sequence[str]) -> Iterator[tuple[str, types.CodeType, Any, int]]:
    """That of the running frames, of these modules, and of a notebook's earlier cells."""
    frame: types.FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not is_library(name := frame.f_globals.get("__name__", "")):
            yield name, frame.f_code, {**frame.f_globals, **frame.f_locals}, frame.f_lasti
    files = [(name, vars(sys.modules[name]).get("__file__") or "") for name in modules]
    cells = [file for file, entry in linecache.cache.items() if entry[1:2] == (None,)]
    for name, file in [*files, *(("__main__", cell) for cell in cells if cell != "<string>")]:
        with contextlib.suppress(SyntaxError, ValueError):
            code = compile("".join(linecache.getlines(file)), file, "exec", 0x2000)  # with `await`
            yield name, code, vars(sys.modules[name]), sys.maxsize


def _doubt_writes(
    code: types.CodeType, variables: Any, end: int, modules: list[Baseline], seen: set[object]
) -> None:
    """Follows what each statement loads, and takes from the baselines what it may have written."""
    holders = {id(node.value): node for node in modules}
    names = {node.holder.module for node in modules}
    loaded: list[object] = []
    by_any_name = not {"setattr", "vars", "__dict__", "globals"}.isdisjoint(code.co_names)
    for step in itertools.takewhile(lambda s: s.offset < end, dis.get_instructions(code)):
        verb, _, noun = step.opname.partition("_")
        if verb == "IMPORT" and noun in ("NAME", "FROM") and end < sys.maxsize:
            _use(step.argval, _new_import())
        elif verb == "LOAD" and noun in ("NAME", "GLOBAL", "FAST", "DEREF", "FAST_BORROW"):
            loaded.append(variables.get(step.argval))
        elif verb == "LOAD" and noun in ("ATTR", "METHOD") and loaded:
            owner = holders.get(id(loaded[-1])) or imported.get(id(loaded[-1]))
            if owner and isinstance(owner.value, CODE_TYPES) and step.argval in owner.entries:
                loaded[-1] = owner.entries[step.argval]
        elif verb in ("STORE", "DELETE", "POP", "RETURN"):
            if noun == "GLOBAL":
                loaded.append(sys.modules.get(variables.get("__name__")))
            writes = noun in ("ATTR", "SUBSCR", "SLICE", "GLOBAL", "TOP")
            # An assignment's target is loaded last.
            for value in loaded if noun == "TOP" else loaded[-1:] if noun != "SUBSCR" else loaded:
                node = holders.get(id(value)) or imported.get(id(value))
                if not (writes and node and node.holder.module in names):
                    continue
                if noun in ("ATTR", "GLOBAL"):
                    node.entries[step.argval] = object()
                elif by_any_name or not isinstance(value, CODE_TYPES):
                    _doubt(node)
            for value in loaded:
                if type(value) is types.FunctionType and value not in seen:
                    seen.add(value)
                    if not is_library(value.__module__):
                        _doubt_writes(value.__code__, value.__globals__, sys.maxsize, modules, seen)
            loaded = []


def _doubt(whole: Baseline) -> None:
    """Makes the data in an object count as changed."""
    pending = [whole]
    for node in pending:
        if node.holder == whole.holder and not node.changes:
            data = [key for key, value in node.entries.items() if not callable(value)]
            node.entries |= dict.fromkeys(data, object())
            if data or issubclass(type(node.value), (dict, *SEQUENCES, *BUFFERS)):
                node.replace()
            pending += [part for part in node.parts.values() if not callable(part.value)]
