"""Takes the baseline of each of the user's modules at the moment when its import ends."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import itertools
import linecache
import re
import sys
import threading
import types
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from amonarch.protocol.shipments import Address, Binding, Holder, Prelude
from amonarch.shipping import opaque
from amonarch.shipping.baselines import Baseline, Survey, imported, latest
from amonarch.shipping.plain_values import ABSENT, BUFFERS, SEQUENCES
from amonarch.shipping.user_code import is_library, is_users, is_users_spec

Variables = Mapping[str, object]

_MUTATOR = re.compile(r"pop\w*|append\w*|setdefault|add|update|extend|insert|remove|[a-z]\w*[a-z]_")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR")

#: Held while baselines are read or changed.
lock = threading.RLock()
#: How often baselines have been taken.
noted = 0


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


def _note(name: str, before: Variables) -> None:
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
                    _mark_changed(part)
        _take_baseline(name, but=changed)


def _take_baseline(name: str, but: Sequence[str] = ()) -> None:
    global noted
    noted += 1
    _baselines[name] = Baseline(sys.modules[name], Holder(name)).note(imported, but)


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
        if _imports[name] is not group and (new := _imports[name].uses - group.uses):
            group.uses.update(new)
            group.bindings.update(_survey(new).bindings)


def _survey(modules: set[str], made_by: str = "") -> Survey:
    return Survey([_baselines[name] for name in modules & _baselines.keys()], made_by=made_by)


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
        if outer is None:
            with lock, contextlib.suppress(Exception):
                _survey(group.uses - {self._spec.name}, made_by=self._spec.name)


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
            _note(self.name, {})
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
    """For modules whose import we missed. Whatever later code wrote to counts as changed."""
    for name in names:
        _take_baseline(name)
    for code, variables, end in _code_so_far(names):
        if others := set(names) - {variables.get("__name__")}:
            _mark_writes(code, variables, end, others, set())
    for name in names:
        _imports.setdefault(name, _Import(-1, set(names), {}))


def _code_so_far(modules: Sequence[str]) -> Iterator[tuple[types.CodeType, Variables, int]]:
    """That of the running frames, of these modules, and of a notebook's earlier cells."""
    frame: types.FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not is_library(frame.f_globals.get("__name__")):
            yield frame.f_code, {**frame.f_globals, **frame.f_locals}, frame.f_lasti
    files = [(name, vars(sys.modules[name]).get("__file__") or "") for name in modules]
    cells = [file for file, entry in linecache.cache.items() if entry[1:2] == (None,)]
    for name, file in [*files, *(("__main__", cell) for cell in cells)]:
        with contextlib.suppress(SyntaxError, ValueError):
            source = "".join(linecache.getlines(file))
            code = compile(source, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            yield code, vars(sys.modules[name]), sys.maxsize


def _mark_writes(
    code: types.CodeType, variables: Variables, end: int, modules: set[str], seen: set[Baseline]
) -> None:
    """Follows what each statement loads, and marks as changed whatever it may have written."""
    by_id = ChainMap({id(_baselines[name].value): _baselines[name] for name in modules}, imported)
    by_any_name = not {"setattr", "vars", "__dict__", "globals"}.isdisjoint(code.co_names)
    loaded: list[Baseline | None] = []
    prints = False
    for step in itertools.takewhile(lambda s: s.offset < end, dis.get_instructions(code)):
        verb, _, noun = step.opname.partition("_")
        last = loaded[-1] if loaded else None
        is_attribute = verb == "LOAD" and noun in ("ATTR", "METHOD")
        if is_attribute and last and last.holder.module in modules and _mutates(last, step.argval):
            _mark_changed(last)  # even if the result is used, as in `job = QUEUE.pop()`
        if verb == "IMPORT" and noun in ("NAME", "FROM") and end < sys.maxsize:
            with contextlib.suppress(Exception):  # as for any import, which must not fail
                _use(step.argval, _new_import())
        elif verb == "LOAD" and noun in ("NAME", "GLOBAL", "FAST", "DEREF", "FAST_BORROW"):
            loaded.append(by_id.get(id(variables.get(step.argval))))
            prints |= step.argval == "print"
        elif is_attribute and last and step.argval in last.entries:
            entry = last.entries[step.argval]
            if _is_data(entry) or type(last.value) is types.ModuleType:  # or else it is a method
                loaded[-1] = last.parts.get(step.argval) or by_id.get(id(entry))
        elif verb in ("STORE", "DELETE", "POP", "RETURN"):
            if noun == "GLOBAL":
                last = _baselines.get(str(variables.get("__name__")))
            # An assignment's target is loaded last. A call that is made for effects ends in a pop.
            writes = noun in ("SUBSCR", "SLICE") or (noun == "TOP" and not prints)
            for node in [last] if noun in ("ATTR", "GLOBAL") else loaded if writes else ():
                if node is None or node.holder.module not in modules:
                    continue
                if not writes and step.argval in node.entries:
                    node.entries[step.argval] = object()
                elif type(node.value) is types.FunctionType:
                    continue
                elif by_any_name or type(node.value) is not types.ModuleType:
                    _mark_changed(node)
            for node in {*filter(None, loaded)} - seen:
                if type(called := node.value) is types.FunctionType:
                    seen.add(node)
                    _mark_writes(called.__code__, called.__globals__, sys.maxsize, modules, seen)
            loaded, prints = [], False


def _mutates(node: Baseline, name: str) -> bool:
    """Whether this names a method that may change the object."""
    pending = [name]
    for called in pending:
        method = inspect.getattr_static(node.kind, called, None)
        if type(method) is not types.FunctionType:
            if _MUTATOR.fullmatch(called) and (method is not None or called != name):
                return True
        elif any(step.opname in _STORES for step in dis.get_instructions(method)):
            return True
        else:
            pending += set(method.__code__.co_names).difference(pending)
    return False


def _is_data(value: object) -> bool:
    return not (callable(value) or hasattr(type(value), "__get__"))


def _mark_changed(whole: Baseline) -> None:
    """Makes the data in an object count as changed."""
    pending = [whole]
    for node in pending:
        if node.holder == whole.holder and not node.changes:
            data = [key for key, value in node.entries.items() if _is_data(value)]
            node.entries |= dict.fromkeys(data, object())
            if data or issubclass(type(node.value), (dict, *SEQUENCES, *BUFFERS)):
                node.replace()
            pending += [part for part in node.parts.values() if _is_data(part.value)]
