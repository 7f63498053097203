"""Runs the source of a cell on workers, each of which keeps the variables that it assigns."""

from __future__ import annotations

import ast
import contextlib
import dis
import itertools
import linecache
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from amonarch.api.mesh import DeviceMesh, facade_of
from amonarch.controller.future import Future
from amonarch.errors import AmonarchError, WrongMesh
from amonarch.functions.packing import pickled
from amonarch.functions.remote import prepare_call
from amonarch.handles.handle import AnyHandle, place_of
from amonarch.handles.issue import check_access
from amonarch.handles.mesh import World, controller_of, layout_of, world_of
from amonarch.protocol.geometry import Layout

_numbers = itertools.count(1)


class RemoteCell:
    """`variables` are the notebook's; those that the cell reads before assigning go with it."""

    def __init__(self, source: str, variables: dict[str, object]) -> None:
        filename = f"<remote cell {next(_numbers)}>"
        source = f"# %%remote\n{source}"  # so that lines have the numbers that the user sees
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        tree = ast.parse(source, filename)
        for last in tree.body[-1:]:
            if isinstance(last, ast.Expr) and not source.rstrip().endswith(";"):
                target = ast.Name(_RESULT, ast.Store())
                tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
        self._code = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        reads, self._maybe_reads, self._function_reads = _names(self._code)
        self._variables = variables
        self._inputs = {name: variables[name] for name in sorted(reads & variables.keys())}

    def mesh_of_inputs(self) -> DeviceMesh | None:
        """The open mesh of a tensor that the cell names."""
        meshes = (
            facade_of(place_of(v).mesh) for v in self._inputs.values() if isinstance(v, AnyHandle)
        )
        return next((mesh for mesh in meshes if not controller_of(mesh).closed), None)

    def run(self, mesh: DeviceMesh, layout: Layout) -> Future[list[set[str]]]:
        """On the ranks of `layout`, a part of `mesh`."""
        assigned = _assigned.setdefault(world_of(mesh), {})
        everywhere = set.intersection(*(assigned.setdefault(r, set()) for r in layout.ranks))
        inputs = {name: value for name, value in self._inputs.items() if name not in everywhere}
        for name, value in inputs.items():
            _check_sendable(name, value, mesh, layout)
        # Functions from earlier cells may read these, or a branch may skip their assignment.
        in_functions = _function_reads.setdefault(world_of(mesh), set())
        in_functions |= self._function_reads
        for name in ((in_functions | self._maybe_reads) & self._variables.keys()) - everywhere:
            with contextlib.suppress(AmonarchError):
                homes = _check_sendable(name, self._variables[name], mesh, layout)
                if homes <= {mesh}:
                    inputs[name] = self._variables[name]
        # Handles are arguments of their own, so that errors name them.
        handles = {name: value for name, value in inputs.items() if isinstance(value, AnyHandle)}
        with mesh.activate():
            call = prepare_call(remote_cell, _Job(self._code, inputs), **handles)
        # Through the cell's own file, or errors would name a line of IPython's as the user's.
        issue = compile("call.by_value(layout)", self._code.co_filename, "eval")
        return eval(issue, {"call": call, "layout": layout})

    def ran(self, mesh: DeviceMesh, layout: Layout, kept: list[set[str]]) -> None:
        _assigned[world_of(mesh)].update(zip(layout.ranks, kept, strict=True))


_RESULT = "__cell_result__"
_assigned: weakref.WeakKeyDictionary[World, dict[int, set[str]]] = weakref.WeakKeyDictionary()
_function_reads: weakref.WeakKeyDictionary[World, set[str]] = weakref.WeakKeyDictionary()


def _check_sendable(name: str, value: object, mesh: DeviceMesh, layout: Layout) -> set[DeviceMesh]:
    """The meshes of the handles in it."""
    found = pickled(f"the variable {name!r}", value)[1]
    handles = [handle for handle in found if isinstance(handle, AnyHandle)]
    for handle in handles:
        _check_reach(name, facade_of(place_of(handle).mesh), mesh, layout)
    check_access(handles, [f"the variable {name!r}"] * len(handles))
    return {facade_of(place_of(handle).mesh) for handle in handles}


def _check_reach(name: str, home: DeviceMesh, mesh: DeviceMesh, layout: Layout) -> None:
    controller_of(home).check_open()
    if world_of(home) is not world_of(mesh) or not set(layout.ranks) <= set(layout_of(home).ranks):
        raise WrongMesh(
            f"the variable {name!r} is on {home}, which lacks some of the ranks that this cell "
            "runs on; name its mesh after %%remote, or move it with to_mesh()"
        )


def _names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that `code` reads before any assignment, after one, and in its functions."""
    assigns: set[str] = set()
    before: set[str] = set()
    after: set[str] = set()
    in_functions: set[str] = set()
    for op, name in _accesses(code):
        if op == "STORE_NAME":
            assigns.add(name)
        elif op in ("LOAD_NAME", "LOAD_GLOBAL"):
            (after if name in assigns else before).add(name)
            if op == "LOAD_GLOBAL":
                in_functions.add(name)
    return before, after, in_functions


def _accesses(code: CodeType) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from (pair for pair in _accesses(instruction.argval) if "LOAD" in pair[0])
        else:
            yield instruction.opname, instruction.argval


@dataclass
class _Job:
    code: CodeType
    inputs: dict[str, object]


_namespace: dict[str, object] = {"__name__": "__main__"}


def remote_cell(job: _Job, /, **_: object) -> set[str]:
    """Runs on a worker. Gives the names that it then has."""
    lent = {name: value for name, value in job.inputs.items() if name not in _namespace}
    _namespace.update(lent)
    try:
        exec(job.code, _namespace)
        if (result := _namespace.pop(_RESULT, None)) is not None:
            print(repr(result))
    finally:
        # Kept, they would hold tensors' memory and hide the notebook's later values.
        for name, value in lent.items():
            if _namespace.get(name) is value:
                del _namespace[name]
    return set(_namespace)
