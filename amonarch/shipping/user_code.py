"""Which modules are the user's own, and what their code names."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})
#: With these, code can read a variable that it does not name.
ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "getmembers"})
ANY_GLOBAL = frozenset({"globals", "eval", "exec"})


def parameters_of(function: Callable[..., object], unwrap: bool = True) -> inspect.Signature:
    """From Python 3.14 on, an annotation may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        lazily = Format.FORWARDREF
        return inspect.signature(function, follow_wrapped=unwrap, annotation_format=lazily)
    return inspect.signature(function, follow_wrapped=unwrap)


def is_users(module: object) -> bool:
    """Whether this names a module that workers import, and that is no installed library."""
    if type(module) is not str or module == "__main__":
        return False
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec is not None and is_users_spec(module, spec)


def is_users_spec(module: str, spec: ModuleSpec) -> bool:
    path = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return _is_users_file(module, path)


def is_library(module: object) -> bool:
    return module in sys.modules and module != "__main__" and not is_users(module)


@functools.lru_cache(maxsize=4096)
def _is_users_file(module: str, path: str) -> bool:
    return (
        module.partition(".")[0] not in ("amonarch", "numpy", "torch")
        and (path.endswith(".py") or os.path.isdir(path))
        and not path.startswith(_STDLIB)
        and _INSTALLED.isdisjoint(path.split(os.sep))
        and not _was_installed(module.partition(".")[0], Path(path))
    )


def _was_installed(package: str, path: Path) -> bool:
    """Into some other folder than `site-packages`, as `pip install --target` does."""
    tops = (part for part in (path, *path.parents) if part.name in (package, f"{package}.py"))
    return any(top.name in _installed_in(top.parent) for top in tops)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: Path) -> frozenset[str]:
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(re.findall(r"^[^/,\n]+", "\n".join(records), re.MULTILINE))


class Mentions(NamedTuple):
    """`names` may be attributes or keys. `imports` are modules, with leading dots if relative."""

    globals: frozenset[str]
    names: frozenset[str]
    imports: frozenset[str]


# By identity, since hashing a code object reads all of it.
_mentions: dict[int, tuple[Mentions, weakref.ref[types.CodeType]]] = {}


def mentions_of(code: types.CodeType) -> Mentions:
    """With those of the functions and classes that it defines."""
    if (key := id(code)) not in _mentions:
        forget = _mentions.pop
        _mentions[key] = _read(code), weakref.ref(code, lambda _: forget(key, None))
    return _mentions[key][0]


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def _read(code: types.CodeType) -> Mentions:
    strings = set(_strings_in(code.co_consts))
    reads, imports = set(), set() if _IMPORTERS.isdisjoint(code.co_names) else set(strings)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname.endswith(("_GLOBAL", "LOAD_NAME", "_GLOBALS")):
            reads.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.add("." * steps[at - 2].argval + step.argval)
    parts = [(reads, {*code.co_names, *strings}, imports), *map(mentions_of, nested_code(code))]
    return Mentions(*(frozenset().union(*sets) for sets in zip(*parts, strict=True)))


def _strings_in(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings_in(constant)


def modules_imported(modules: Iterable[str], importer: Mapping[str, object]) -> Iterator[str]:
    """The full names of these modules and their packages, as code with these globals means them."""
    for module in modules:
        name = module.lstrip(".")
        if level := len(module) - len(name):
            package = str(importer.get("__package__")).rsplit(".", level - 1)[0]
            name = f"{package}.{name}" if name else package
        while name:
            yield name
            name = name.rpartition(".")[0]


def is_named(code: types.FunctionType | type) -> bool:
    """Whether a function or a class goes by name: its module has it, and is not the script."""
    if code.__module__ == "__main__":
        return False
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code
