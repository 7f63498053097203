"""Which modules are the user's own, and what their code names."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})


def is_users(module: object) -> bool:
    """Whether this names a module that workers import, and that is no installed library."""
    if type(module) is not str or module == "__main__":
        return False
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if spec is None:
        return False
    return _is_users_file(
        module, spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    )


@functools.lru_cache(maxsize=4096)
def _is_users_file(module: str, path: str) -> bool:
    return (
        module.partition(".")[0] not in ("amonarch", "numpy", "torch")
        and (path.endswith(".py") or os.path.isdir(path))
        and not path.startswith(_STDLIB)
        and _INSTALLED.isdisjoint(path.split(os.sep))
    )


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


# What a line asks in order to learn which process it runs in, and what it may do with the answer.
_ABOUT_PROCESS = frozenset({"getpid", "gethostname", "is_available", "device_count"})
_RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE"})
_HARMLESS = _ABOUT_PROCESS | {"get", "getenv", "int", "str", "bool", "device", "min", "max"}


def describes_process(module: str, name: str, value: object) -> bool:
    """Whether a variable is like `RANK = int(os.environ.get("RANK", 0))`, and is still that."""
    line = _lines_about_process(module).get(name)
    try:
        return line is not None and bool(eval(line, dict(vars(sys.modules[module]))) == value)
    except Exception:
        return False


def _lines_about_process(module: str) -> Mapping[str, types.CodeType]:
    if not is_users(module):
        return {}
    variables = vars(sys.modules[module])
    return _parse(module, "".join(linecache.getlines(variables.get("__file__") or "")))


@functools.lru_cache(maxsize=256)
def _parse(module: str, source: str) -> Mapping[str, types.CodeType]:
    lines: dict[str, types.CodeType] = {}
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):  # it is being edited
        return lines
    for statement in statements:
        match statement:
            case ast.ImportFrom(origin, aliases, level):
                _note_import(module, "." * level + (origin or ""), aliases, lines)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if value is not None and _asks_about_process(value, lines):
                    lines[name] = compile(ast.Expression(value), module, "eval")
    return lines


_importing: set[str] = set()


def _note_import(
    module: str, origin: str, aliases: list[ast.alias], lines: dict[str, types.CodeType]
) -> None:
    origin = absolute(origin, vars(sys.modules[module]))
    if origin in _importing:
        return
    _importing.add(origin)
    try:
        theirs = _lines_about_process(origin)
    finally:
        _importing.discard(origin)
    for alias in aliases:
        if alias.name in theirs:
            source = f"__import__('sys').modules[{origin!r}].{alias.name}"
            lines[alias.asname or alias.name] = compile(source, module, "eval")


def _asks_about_process(value: ast.expr, known: Mapping[str, object]) -> bool:
    nodes = list(ast.walk(value))
    calls = {ast.unparse(n.func).rpartition(".")[2] for n in nodes if isinstance(n, ast.Call)}
    return calls <= _HARMLESS and (
        not calls.isdisjoint(_ABOUT_PROCESS)
        or any(isinstance(node, ast.Name) and node.id in known for node in nodes)
        or any(isinstance(node, ast.Constant) and node.value in _RANK_VARIABLES for node in nodes)
    )


def absolute(module: str, importer: Mapping[str, object]) -> str:
    """The full name of a module, as the one with these globals imports it."""
    name = module.lstrip(".")
    if level := len(module) - len(name):
        package = str(importer.get("__package__")).rsplit(".", level - 1)[0]
        return f"{package}.{name}" if name else package
    return name
