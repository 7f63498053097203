"""A test's side of the null CUDA runtime in tests/cuda/runtime: counters, switches and detectors.

Where a function takes `where`, that is a mesh, a list of pids, or `None` for this process.
"""

import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from amonarch import Future

ACTIVE = "NULL_CUDA_FOLDER" in os.environ
FOLDER = Path(os.environ.get("NULL_CUDA_FOLDER", ""))
SPOILED_BYTE = 0xDB


class Counts(NamedTuple):
    """Totals since the process began, to be subtracted. Work in a graph counts as one launch."""

    kernels: int
    copies: int
    collectives: int
    graph_launches: int
    captures: int
    synchronizations: int
    allocations: int
    device_bytes: int
    peak_device_bytes: int
    pinned_bytes: int
    unfinished: int
    unfinished_collectives: int

    @property
    def launches(self):
        return self.kernels + self.copies + self.collectives + self.graph_launches

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class _Panel(ctypes.Structure):
    _switches = ("hold", "hold_collectives", "lag_microseconds", "cuda_error", "nccl_error")
    _fields_ = [(name, ctypes.c_int64) for name in Counts._fields + _switches]


class Collective(NamedTuple):
    """One call of NCCL. The calls of a group share their `launch`, and matching ones a `name`."""

    launch: int
    name: str
    communicator: str
    form: str
    count: int
    dtype: str
    op: str
    peer: int
    stream: int
    input: int
    output: int


class Fault(NamedTuple):
    detector: str
    what: str


def pids(where=None):
    if where is None:
        torch.cuda.current_device()
        return [os.getpid()]
    return where if isinstance(where, list) else [r.pid for r in where.status().result()]


def _panel(pid):
    with open(FOLDER / f"{pid}.panel", "r+b") as file:
        return _Panel.from_buffer(mmap.mmap(file.fileno(), 0))


def counts(where=None):
    """A list, with an item for each rank."""
    panels = [_panel(pid) for pid in pids(where)]
    return [Counts(*(getattr(panel, name) for name in Counts._fields)) for panel in panels]


@contextlib.contextmanager
def _switched(where, name, value):
    panels = [_panel(pid) for pid in pids(where)]
    before = [getattr(panel, name) for panel in panels]
    for panel in panels:
        setattr(panel, name, value)
    try:
        yield
    finally:
        for panel, old in zip(panels, before, strict=True):
            setattr(panel, name, old)


def hold(where=None):
    """In this block the devices finish nothing."""
    return _switched(where, "hold", 1)


def hold_collectives(where=None):
    """In this block NCCL's kernels wait, unless they are aborted. So do their peers'."""
    return _switched(where, "hold_collectives", 1)


def lag(where, seconds):
    """In this block work finishes no sooner than this long after its launch."""
    return _switched(where, "lag_microseconds", int(seconds * 1e6))


def device_assert(where=None):
    """In this block a wait for the device reports a failed assertion in a kernel."""
    return _switched(where, "cuda_error", 710)


def nccl_error(where=None):
    """In this block communicators report that a peer has gone."""
    return _switched(where, "nccl_error", 6)


def _lines(path, start=0):
    """Each whole line's fields, and where the lines end."""
    try:
        with open(path, "rb") as file:
            file.seek(start)
            text = file.read()
    except FileNotFoundError:
        return [], start
    text = text[: text.rfind(b"\n") + 1]
    return [line.split("\t") for line in text.decode().splitlines()], start + len(text)


def _collective(fields):
    kinds = Collective.__annotations__.values()
    return Collective(*(kind(field) for kind, field in zip(kinds, fields, strict=True)))


def collectives(where=None):
    """For each rank, the calls of NCCL that it has launched, those in graphs among them."""
    lines = (_lines(FOLDER / f"{pid}.collectives")[0] for pid in pids(where))
    return [[_collective(fields) for fields in rank] for rank in lines]


def aborts(where=None):
    """For each rank, the communicators that it has aborted."""
    return [[name for (name,) in _lines(FOLDER / f"{pid}.aborts")[0]] for pid in pids(where)]


def is_spoiled(value):
    """Whether a value on the host holds bytes that came from an aborted collective."""
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
            return False
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
            raw = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            marked = (raw.view(-1, value.element_size()) == SPOILED_BYTE).all(1)
            # Any long run of ordinary bytes has that one among them.
            is_bytes = value.element_size() == 1
            return bool(marked.any() and (marked.all() or not is_bytes))
    if isinstance(value, dict):
        return is_spoiled(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_spoiled, value))
    return isinstance(value, int | float) and value in _SPOILED_NUMBERS


_SPOILED_NUMBERS = {struct.unpack_from(code, bytes([SPOILED_BYTE]) * 8)[0] for code in "fdiq"}


class Detectors:
    """`take()` gives the faults that any process has shown since it was last called."""

    def __init__(self):
        self._read = collections.Counter()
        self._launched = collections.defaultdict(dict)  # by pid, and then by name
        self._reported = set()
        self._results = []

    def _news(self, suffix):
        for path in sorted(FOLDER.glob(f"*.{suffix}")):
            lines, self._read[path] = _lines(path, self._read[path])
            yield from ((int(path.stem), fields) for fields in lines)

    def take(self):
        faults = [
            Fault(kind, f"process {pid}: {what}") for pid, (kind, what) in self._news("faults")
        ]
        results, self._results = self._results, []
        return faults + results + list(self._disorders())

    def _disorders(self):
        active = set()
        for pid, fields in self._news("collectives"):
            call = _collective(fields)
            self._launched[pid][call.name] = call
            active.add(pid)
        for pair in itertools.combinations(sorted(self._launched), 2):
            if not active.isdisjoint(pair):
                for names, what in _disagreements(*(self._launched[pid] for pid in pair)):
                    if names not in self._reported:
                        self._reported.add(names)
                        yield Fault("order", f"processes {pair[0]} and {pair[1]} {what}")

    @contextlib.contextmanager
    def watching_results(self):
        """A worker may download what an abort spoiled. The fault is for a future to return it."""
        result = Future.result

        def checked(future, timeout=None):
            try:
                value = result(future, timeout)
            finally:
                del future  # or an error's traceback would hold it in a cycle
            if any(FOLDER.glob("*.spoiled")) and is_spoiled(value):
                what = "a future gave a value that comes from an aborted collective"
                self._results.append(Fault("abort", what))
            return value

        with mock.patch.object(Future, "result", checked):
            yield


def _disagreements(first, second):
    def terms(call):
        pair = call.form in ("send", "recv")
        return (call.count, call.dtype) if pair else (*call[3:7], call.peer)

    shared = [(call, second[name]) for name, call in first.items() if name in second]
    latest = None  # of the calls so far, the one that the second process launched last
    for ours, theirs in sorted(shared, key=lambda both: (both[0].launch, both[1].launch)):
        if terms(ours) != terms(theirs):
            yield ours.name, f"matched {terms(ours)} with {terms(theirs)}"
        if latest is None or theirs.launch >= latest.launch:
            latest = theirs
        else:
            what = f"{latest.form} {latest.name} and {ours.form} {ours.name}"
            yield (latest.name, ours.name), f"launched {what} in opposite orders"


detectors = Detectors()
