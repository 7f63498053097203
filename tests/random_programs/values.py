"""The model's data: meshes, the memory of each rank, and which failures have reached it."""

import contextlib
from dataclasses import dataclass

import numpy
import torch


class Unpredictable(Exception):
    """Neither torch nor the manual says what happens next, so the program ends here."""


@dataclass(eq=False)
class Cause:
    """A failure at a line of the program. The lowest `order` was sent first."""

    line: int
    rank: int
    order: int


# A fault is a set of pairs: a cause, and whether it is sure to have got here. What is not sure
# comes of a replay, which may fail more than the eager run.
GOOD = frozenset()


def unsure(fault):
    return frozenset((cause, False) for cause, _ in fault)


def is_sure(fault):
    return any(sure for _, sure in fault)


def reportable(fault):
    """The lines and ranks that an error may name: the first cause, or one that is not sure."""
    first = min((cause.order for cause, sure in fault if sure), default=None)
    return {(cause.line, cause.rank) for cause, sure in fault if not sure or cause.order == first}


class Mesh:
    def __init__(self, model, names, grid):
        self.model, self.names, self.grid = model, tuple(names), numpy.asarray(grid)
        self.ranks = self.grid.reshape(-1).tolist()
        self.sizes = dict(zip(self.names, self.grid.shape, strict=True))
        self.coords = {
            int(self.grid[at]): dict(zip(self.names, at, strict=True))
            for at in numpy.ndindex(self.grid.shape)
        }

    def slice(self, **coords):
        if not coords.keys() <= self.sizes.keys():
            raise Unpredictable
        index = tuple(coords.get(name, slice(None)) for name in self.names)
        kept = [name for name, at in zip(self.names, index, strict=True) if type(at) is slice]
        return Mesh(self.model, kept, self.grid[index])

    def flatten(self, name):
        return Mesh(self.model, [name], self.ranks)

    def rename(self, **new):
        return Mesh(self.model, [new.get(name, name) for name in self.names], self.grid)

    def rank_at(self, coords):
        return int(self.grid[tuple(coords.get(name, 0) for name in self.names)])

    def group(self, rank, dims):
        fixed = {name: at for name, at in self.coords[rank].items() if name not in dims}
        return [other for other, at in self.coords.items() if fixed.items() <= at.items()]

    def activate(self):
        return changed(self.model.task, "mesh", self)


@contextlib.contextmanager
def changed(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Memory:
    """What a tensor and its aliases share: on each rank, the elements and a fault for each."""

    def __init__(self, values):
        self.data = {
            rank: value.clone(memory_format=torch.contiguous_format)
            for rank, value in values.items()
        }
        self.faults = {rank: {} for rank in values}
        self.size = next(iter(values.values())).numel()
        self.loosely_claimed = False
        self.history = GOOD

    def fault(self, rank, cells=None):
        faults = self.faults[rank]
        return GOOD.union(*(faults.get(at, GOOD) for at in (faults if cells is None else cells)))

    def fail(self, rank, fault):
        """A failure reaches every alias. If they had differed, any of the causes may be named."""
        if fault:
            faults = self.faults[rank]
            self.history |= fault
            if len({faults.get(at, GOOD) for at in range(self.size)}) > 1:
                fault |= unsure(fault | self.fault(rank))
            self.faults[rank] = {at: faults.get(at, GOOD) | fault for at in range(self.size)}

    def overwrite(self, rank, cells, fault):
        """Sets `cells` from values that have `fault`."""
        if not is_sure(fault):
            before = self.fault(rank, cells)
            for at in cells:
                self.faults[rank].pop(at, None)
            fault = fault and fault | unsure(before)
        self.fail(rank, fault)

    def snapshot(self):
        """A function that puts everything back as it is now."""
        data = {rank: value.clone() for rank, value in self.data.items()}
        faults = {rank: dict(found) for rank, found in self.faults.items()}

        def restore():
            self.faults = faults
            for rank, value in data.items():
                self.data[rank].copy_(value)

        return restore


def cells_of(view):
    """The positions of a view's elements in its memory."""
    cells = [view.storage_offset()]
    for size, stride in zip(view.shape, view.stride(), strict=True):
        cells = [at + index * stride for at in cells for index in range(size)]
    return cells
