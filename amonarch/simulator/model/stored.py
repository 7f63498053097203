"""The form in which a workload is kept, and the way from the form that came before it.

What users have pickled must open in every later version, so `tests/fixtures` has each form. To
change a field of any class here, add a format, and convert from the older ones in `graph_from`.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
import types
from collections.abc import Mapping

import torch

from amonarch.protocol.commands import GroupSpec, Parameter, Route
from amonarch.protocol.geometry import Layout
from amonarch.protocol.metadata import Meta
from amonarch.protocol.strides import StridedRanks
from amonarch.simulator.model import record, work
from amonarch.simulator.model.graph import TaskGraph

_FORMAT = 1
_FIELDS = ("layout", "works", "lanes", "origins", "calls", "tasks", "allocations", "releases")
#: These names stay, wherever the classes move and whatever they are called.
_NAMED: dict[str, object] = {
    "Allocations": record.Allocations,
    "Awaiting": work.Awaiting,
    "Collective": work.Collective,
    "Crew": record.Crew,
    "Free": work.Free,
    "Function": work.FunctionWork,
    "GroupSpec": GroupSpec,
    "Layout": Layout,
    "Meta": Meta,
    "OpWork": work.OpWork,
    "Parameter": Parameter,
    "Pattern": work.Pattern,
    "Receiving": work.Receiving,
    "Releases": record.Releases,
    "Route": Route,
    "Sending": work.Sending,
    "StridedRanks": StridedRanks,
    "Tasks": record.Tasks,
    "Together": work.Together,
    "Waiting": work.Waiting,
    # Pickle would find these through whichever module happens to have imported torch first.
    **{str(kind): kind for kind in vars(torch).values() if type(kind) is torch.memory_format},
}
_NAMES = {id(value): name for name, value in _NAMED.items()}
#: The modules of `amonarch.simulator` that pickles of format 0 name, and the classes in each.
_FORMAT_0 = {
    "costs": "Fanout Spread",
    "hardware": "Hardware",
    "kernels": "MeasuredOp",
    "memory": "Changes",
    "record": "Allocations Crew Releases Tasks",
    "report": "_Ranks Cohort MemoryHolder RankReport Report StreamReport",
    "symmetry": "Cohorts",
    "timing": "Timing Track",
    "work": "Awaiting Collective Free Function Groups OpWork Path Pattern Receiving Sending "
    "Together Waiting",
    "workload": "Stretches Workload",
}


class _Naming(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return _NAMES.get(id(value))


class _Finding(pickle.Unpickler):
    def persistent_load(self, name: str) -> object:
        return _NAMED[name]


def state_of(graph: TaskGraph) -> dict[str, object]:
    """It names no module of ours, and has nothing that can be worked out again."""
    data = io.BytesIO()
    _Naming(data, protocol=5).dump({name: getattr(graph, name) for name in _FIELDS})
    return {"format": _FORMAT, "graph": data.getvalue()}


def graph_from(state: Mapping[str, object]) -> TaskGraph:
    if (number := state.get("format", 0)) not in (0, _FORMAT):
        raise pickle.UnpicklingError(
            f"this Workload has format {number}, from a later amonarch; upgrade to open it"
        )
    if isinstance(data := state.get("graph"), bytes):
        state = _Finding(io.BytesIO(data)).load()
    graph = TaskGraph(Layout.of({}), record.Tables(), record.Record())
    vars(graph).update({name: state[name] for name in _FIELDS})
    if number == 0:
        graph.works = [_upgraded(each) for each in graph.works]
    return graph


def _upgraded(old: work.Work) -> work.Work:
    if isinstance(old, work.Collective | work.Together):
        return dataclasses.replace(old, groups=GroupSpec(old.groups.layout, old.groups.dims))
    if isinstance(old, work.Transfer):
        path = vars(old)["path"]  # it had no streams, on which no figure depends
        return type(old)(old.name, Route(path.source, "", path.target, ""), old.nbytes)
    return old


class _Retired:
    """Takes the fields of a class that is gone, or whose instances were only a cache."""

    def __new__(cls, *_: object) -> _Retired:
        return super().__new__(cls)


def open_format_0(**kinds: type) -> None:
    """Lets `pickle.load` find the classes that format 0 names. `kinds` are those above the model.

    Pickle has no hook for this. It imports `amonarch` first, and then looks in `sys.modules`.
    """
    known = _NAMED | kinds
    for suffix, names in _FORMAT_0.items():
        module = types.ModuleType(f"amonarch.simulator.{suffix}", "Only for old pickles.")
        vars(module).update({name: known.get(name, _Retired) for name in names.split()})
        sys.modules[module.__name__] = module
