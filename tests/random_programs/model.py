"""amonarch as its manual describes it, in one process: a local tensor for each rank.

Every call takes effect at once, in the order of the program. Nothing here imports amonarch.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections import Counter

import torch

from random_programs import functions
from random_programs.values import (
    GOOD,
    Cause,
    Memory,
    Mesh,
    Unpredictable,
    cells_of,
    changed,
    is_sure,
    reportable,
    unsure,
)

FILE = "<program>"
MODES = ("eager", "coalesced", "compiled")
MESHES = {
    "whole": "mesh",
    "dp0": "mesh.slice(dp=0)",
    "dp1": "mesh.slice(dp=1)",
    "tp1": "mesh.slice(tp=1)",
    "one": "mesh.slice(dp=1, tp=0)",
    "thin": "mesh.slice(tp=slice(0, 1))",
    "flat": "mesh.flatten('all')",
    "crossed": "mesh.rename(dp='tp', tp='dp')",
}
STREAMS = ("main", "side")

VIEWS = {"__getitem__", "t", "transpose", "unsqueeze", "expand", "diagonal", "unbind"}
OVERWRITES = {"copy_", "zero_", "fill_"}
FOLDS = {
    **{"sum": torch.add, "avg": torch.add, "prod": torch.mul},
    **{"min": torch.minimum, "max": torch.maximum},
    **{"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor},
}


def numbers(shape, dtype, start, position):
    """Distinct within a tensor and between the ranks of a mesh."""
    count = torch.Size(shape).numel()
    return torch.arange(start, start + count, dtype=dtype).view(shape) + position * (count + 1)


class Raises(Exception):
    """The statement must raise one of these classes."""

    def __init__(self, *names):
        self.names = set(names)


class Claim:
    """One stream's hold on a memory. `loans` were made of it, and it came through `loan`."""

    def __init__(self, memory, stream, loan=None):
        self.memory, self.stream, self.loan = memory, stream, loan
        self.loans = []
        self.dropped = False


def _operator(name):
    return lambda tensor, other: tensor.model.op(name, tensor, other)


class Tensor:
    """It is `gone` if the block that made it was never sent.

    On the ranks in `void`, it is a view that a failed function never returned.
    """

    def __init__(self, mesh, claim, values, void=None):
        self.void = void or {}
        self.model, self.mesh, self.claim, self.values = mesh.model, mesh, claim, values
        self.memory, self.stream = claim.memory, claim.stream
        first = values[mesh.ranks[0]]
        self.shape, self.dtype, self.cells = first.shape, first.dtype, cells_of(first)
        self.gone = False
        self.block = self.model.task.block
        self.model.undo.append(lambda: setattr(self, "gone", True))

    def fault(self, rank):
        fault = self.memory.fault(rank, self.cells) if self.memory.faults[rank] else GOOD
        if void := self.void.get(rank):
            return fault | void | unsure(fault | void | self.memory.history)
        return fault

    def objections(self, write=False):
        claim, found = self.claim, set()
        if self.gone or claim.dropped:
            found.add("Dropped")
        if any(loan.mutable for loan in claim.loans):
            found.add("Borrowed")
        if write and any(loan and not loan.mutable for loan in (*claim.loans, claim.loan)):
            found.add("MutatingBorrow")
        return found

    def __getattr__(self, name):
        if name in ("reduce", "reduce_", "to_mesh", "slice_mesh", "drop", "tolist", "item"):
            return functools.partial(getattr(self.model, name), self)
        return functools.partial(self.model.op, name, self)

    __add__, __sub__, __mul__ = map(_operator, ("add", "sub", "mul"))
    __iadd__, __isub__, __imul__ = map(_operator, ("add_", "sub_", "mul_"))

    def __getitem__(self, index):
        return self.model.op("__getitem__", self, index)

    def __setitem__(self, index, value):
        self.model.access([self, *_tensors_in([value])], writes=[self])
        self.model.op("copy_" if isinstance(value, Tensor) else "fill_", self[index], value)

    def detach(self):
        """Another name for the same handle, which touches no data."""
        return self


class Slice:
    def __init__(self, tensor, mesh):
        self.tensor, self.mesh = tensor, mesh

    def to_mesh(self, mesh, stream=None):
        return mesh.model.to_mesh(self, mesh, stream)


class Stream:
    def __init__(self, model, name):
        self.model, self.name = model, name

    def activate(self):
        return changed(self.model.task, "stream", self)

    def borrow(self, tensor, mutable=False):
        model, owner = self.model, tensor.claim
        model.access([tensor], writes=[tensor] * mutable, anywhere=True, binding=False)
        tensor.memory.loosely_claimed = True
        loan = Loan(model, owner, mutable)
        loan.lent = model.made(Claim(tensor.memory, self, loan))
        loan.set_out(True)
        model.undo.append(lambda: loan.set_out(False))
        if model.call:
            model.call.loans.append(loan)
        return Tensor(tensor.mesh, loan.lent, tensor.values, tensor.void), loan


class Loan:
    def __init__(self, model, owner, mutable):
        self.model, self.owner, self.mutable = model, owner, mutable

    @property
    def is_out(self):
        return self in self.owner.loans

    def set_out(self, out):
        self.owner.loans = [loan for loan in self.owner.loans if loan is not self] + [self] * out

    def drop(self):
        model = self.model
        if not self.is_out:
            return model.meet_other_blocks(self.owner.memory)
        objections = {"Borrowed"} if self.lent.loans else set()
        if model.recording and self not in model.call.loans:
            objections.add("UsageError")
        model.refuse(objections | model.meet_other_blocks(self.owner.memory))
        self.set_out(False)
        model.undo.append(lambda: self.set_out(True))
        model.set(self.lent, "dropped", True)


class Future:
    def __init__(self, model, value, fault):
        self.model, self.value, self.fault = model, value, fault
        self.block = model.task.block
        self.unsent = self.was_cancelled = False
        model.undo.append(lambda: setattr(self, "unsent", True))

    @property
    def is_held(self):
        return self.block is not None and self.block.is_open and not self.unsent

    def cancel(self):
        self.was_cancelled = True

    def check_awaitable(self):
        """A cancel races with the answer, and another task's block cannot end while this waits."""
        if self.was_cancelled or (self.is_held and self.block is not self.model.task.block):
            raise Unpredictable

    def result(self):
        self.check_awaitable()
        self.model.refuse({"UsageError"} if self.unsent or self.is_held else set())
        named = self.model.observed.get("failure")
        if named in reportable(self.fault) or (is_sure(self.fault) and not self.model.observed):
            self.model.counts[f"failure seen, {'' if is_sure(self.fault) else 'not '}sure"] += 1
            raise Raises("RemoteException")
        if is_sure(self.fault):
            raise Raises(f"a failure at one of the (line, rank) {sorted(reportable(self.fault))}")
        return self.value

    def __await__(self):
        yield from ()
        return self.result()


class Block:
    """A task's open `coalescing()` blocks: an undo log for each, and what they have touched."""

    def __init__(self):
        self.logs, self.causes = [], []
        self.read, self.written, self.memories = set(), set(), set()

    @property
    def is_open(self):
        return bool(self.logs)


class Call:
    """One call of a `@block` function."""

    def __init__(self, number):
        self.number = number
        self.fault = GOOD
        self.claims, self.written, self.loans = set(), set(), []


class Model:
    """`observed` is what the real statement did. It counts where the manual leaves a choice."""

    def __init__(self, mode, counts=None):
        self.mode, self.counts = mode, Counter() if counts is None else counts
        self.observed, self.undo, self.call = {}, [], None
        self.clock = itertools.count()
        mesh = Mesh(self, ["dp", "tp"], [[0, 1], [2, 3]])
        self.meshes = {name: eval(source, {"mesh": mesh}) for name, source in MESHES.items()}
        self.streams = {name: Stream(self, name) for name in STREAMS}
        self.tasks = {}
        self.switch(0)
        calls = ["switch", "use", "begin", "end", "abort", "block"]
        calls += ["spread", "fresh", "abandon", "probe", "later"]
        calls += ["reduce", "reduce_", "to_mesh", "fetch_all", "fetch_shard", "ready"]
        self.names = {name: getattr(self, name) for name in calls} | self.meshes | self.streams
        for name in ("risky", "risky_pair", "risky_write", "risky_update", "risky_view"):
            self.names[name] = functools.partial(self.remote, name)
        self.names["torch"] = types.SimpleNamespace(
            **{name: getattr(torch, name) for name in ("int64", "float64", "float32")},
            **{name: functools.partial(self.op, name) for name in ("add", "cat")},
        )

    def run(self, code, names=None):
        """Runs one statement. What it did can be undone until `commit`."""
        try:
            with torch._C.DisableTorchFunction():
                coroutine = eval(code, self.names if names is None else names)
                if isinstance(coroutine, types.CoroutineType):
                    with contextlib.suppress(StopIteration):
                        coroutine.send(None)
        except NameError:
            raise Raises("NameError", "UnboundLocalError") from None
        except (RuntimeError, IndexError, ValueError, TypeError) as error:  # a bad shape or dtype
            raise Unpredictable from error

    def commit(self):
        if self.task.block:
            self.task.block.logs[-1] += self.undo
        self.undo = []

    def roll_back(self, mark=0):
        while len(self.undo) > mark:
            self.undo.pop()()

    def set(self, owner, name, value):
        self.undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    # Tasks and blocks

    def switch(self, number):
        start = {"mesh": self.meshes["whole"], "stream": self.streams["main"], "block": None}
        self.task = self.tasks.setdefault(number, types.SimpleNamespace(**start))

    def use(self, mesh, stream):
        if self.task.block:
            raise Unpredictable
        self.task.mesh, self.task.stream = mesh, stream

    def begin(self):
        if self.mode != "eager":
            self.task.block = self.task.block or Block()
            self.task.block.logs.append([])

    def end(self):
        if block := self.task.block:
            self.undo += block.logs.pop()
            if not block.is_open:
                self.task.block = None
                orders = {cause.order: next(self.clock) for cause in block.causes}
                for cause in block.causes:
                    cause.order = orders[cause.order]

    def abort(self):
        if self.task.block:
            self._loosen_claims()
            self.end()
            self.roll_back()

    @property
    def recording(self):
        return self.call is not None and self.mode == "compiled"

    def block(self, function):
        calls = itertools.count(1)

        def call(*arguments):
            mark, nested = len(self.undo), self.call is not None
            try:
                with changed(self, "call", self.call or Call(next(calls))):
                    if nested or not self.recording:
                        return function(*arguments)
                    return self._replay(function, arguments)
            except (Raises, NameError):
                if self.mode != "eager":
                    self.roll_back(mark)
                    self._loosen_claims()
                if self.mode == "compiled":  # which of several objections comes first is open
                    raise Raises("NameError", *_REFUSALS) from None
                raise

        return call

    def _loosen_claims(self):
        """What was undone inside a block may or may not stay claimed until the block ends."""
        if block := self.task.block:
            block.read, block.written = set(), set()
            for memory in block.memories:
                memory.loosely_claimed = True

    def _replay(self, function, arguments):
        call = self.call
        self.access(arguments, anywhere=True, binding=False)
        results = function(*arguments)
        self.access(results, anywhere=True, binding=False)
        if any(loan.is_out for loan in call.loans):
            raise Raises("UsageError")
        made = {claim.memory for claim in call.claims if claim.loan is None}
        touched = call.written | {result.memory for result in results}
        fault = call.fault.union(*(m.fault(rank) for m in touched for rank in m.faults))
        fault = fault.union(*(void for result in results for void in result.void.values()))
        for result in results:
            result.void = {r: void | unsure(fault) for r, void in result.void.items() if void}
        for memory in touched & (made | call.written) if fault else ():
            self.undo.append(memory.snapshot())
            for rank in memory.faults:
                memory.fail(rank, unsure(fault))
        self.counts["replay, third or later"] += call.number > 2
        return results

    # Who may touch what

    def refuse(self, objections):
        if objections:
            raise Raises(*objections)

    def meet_other_blocks(self, memory):
        """Around borrows, the manual lets a block keep more from other tasks than it has used."""
        if self.task.block:
            self.task.block.memories.add(memory)
        is_open = self.observed.get("another task") and (memory.loosely_claimed or self.recording)
        is_held = is_open and any(memory in block.memories for block in self._other_blocks())
        return {"UsageError"} if is_held else set()

    def _other_blocks(self):
        return [t.block for t in self.tasks.values() if t.block and t is not self.task]

    def access(self, tensors, writes=(), anywhere=False, binding=True):
        """Refuses what the manual refuses. A use that is `binding` keeps other tasks away."""
        objections = set()
        for tensor in tensors:
            write, claim = any(tensor is other for other in writes), tensor.claim
            objections |= tensor.objections(write) | self.meet_other_blocks(tensor.memory)
            if not anywhere and tensor.mesh is not tensors[0].mesh:
                objections.add("WrongMesh")
            if not anywhere and tensor.stream is not self.task.stream:
                objections.add("WrongStream")
            for block in self._other_blocks():
                if (
                    tensor.block is block
                    or claim in block.written
                    or (write and claim in block.read)
                ):
                    objections.add("UsageError")
        self.refuse(objections)
        if block := self.task.block:
            for tensor in () if binding else tensors:
                tensor.memory.loosely_claimed = True
            if binding:
                block.read.update(tensor.claim for tensor in tensors)
                block.written.update(tensor.claim for tensor in writes)
        for tensor in writes:
            if self.call:
                self.call.fault = self.call.fault.union(*tensor.void.values())
            self.undo.append(tensor.memory.snapshot())
            if self.call:
                self.call.written.add(tensor.memory)

    def drop(self, tensor):
        claim = tensor.claim
        if tensor.gone or claim.dropped:
            return
        objections = {"Borrowed"} if claim.loans else set()
        if self.recording and claim not in self.call.claims:
            objections.add("UsageError")
        for block in self._other_blocks():
            if tensor.block is block or claim in block.read | block.written:
                objections.add("UsageError")
        self.refuse(objections | self.meet_other_blocks(tensor.memory))
        self.set(claim, "dropped", True)

    # Values and failures

    def made(self, claim):
        if self.call:
            self.call.claims.add(claim)
        return claim

    def new(self, mesh, values, faults=None, stream=None):
        memory = Memory(values)
        for rank, fault in (faults or {}).items():
            memory.fail(rank, fault)
        if self.task.block:
            self.task.block.memories.add(memory)
        return Tensor(mesh, self.made(Claim(memory, stream or self.task.stream)), memory.data)

    def reading(self, tensors, rank):
        fault = GOOD.union(*(tensor.fault(rank) for tensor in tensors))
        if fault and self.call:
            self.call.fault |= fault
        return fault

    def failing(self, fault, rank, order, kind):
        """`fault` of the inputs, with this command's own failure if it got to run."""
        if is_sure(fault):
            return fault
        frame = sys._getframe()
        while frame.f_code.co_filename != FILE:
            frame = frame.f_back
        cause = Cause(frame.f_lineno, rank, order)
        self.counts[f"failure of {kind}"] += 1
        if self.task.block:
            self.task.block.causes.append(cause)
        if self.call:
            self.call.fault |= {(cause, True)}
            self.counts["failure begins in a third or later replay"] += (
                self.recording and self.call.number > 2
            )
        return fault | {(cause, True)}

    def spread(self, mesh, shape, dtype, start):
        return self.new(
            mesh, {r: numbers(shape, dtype, start, at) for at, r in enumerate(mesh.ranks)}
        )

    def fresh(self, shape, dtype, start):
        return self.spread(self.task.mesh, shape, dtype, start)

    def op(self, name, *args, out=None):
        inputs = _tensors_in(args)
        if name == "double" and inputs[0].dtype == torch.float64:
            return inputs[0]
        in_place = name.endswith("_") and name not in VIEWS
        target = inputs[0] if in_place else out
        self.access([*inputs, *_tensors_in([out])], writes=_tensors_in([target]))
        mesh, function = inputs[0].mesh, getattr(torch.Tensor, name, None) or getattr(torch, name)
        if name in VIEWS:
            views = {rank: function(*_on(rank, args)) for rank in mesh.ranks}
            view = functools.partial(Tensor, mesh, inputs[0].claim, void=inputs[0].void)
            if name != "unbind":
                return view(views)
            rows = zip(*views.values(), strict=True)
            return [view(dict(zip(views, row, strict=True))) for row in rows]
        if target is not None:
            _check_writable(target, inputs)
        overwrites = name in OVERWRITES or out is not None
        read = inputs[1:] if name in OVERWRITES else inputs
        values, faults, order = {}, {}, next(self.clock)
        for rank in mesh.ranks:
            faults[rank] = self.reading(read, rank)
            try:
                values[rank] = function(*_on(rank, args))
            except RuntimeError as error:
                if "ZeroDivision" not in str(error):
                    raise
                faults[rank] = self.failing(faults[rank], rank, order, "an op")
                values[rank] = inputs[0].values[rank] + inputs[1].values[rank]
        if target is None:
            return self.new(mesh, values, faults)
        if overwrites:
            self._overwrite(target, values, faults)
        for rank in () if overwrites else mesh.ranks:
            target.memory.fail(rank, faults[rank])
        return target

    def _overwrite(self, target, values, faults):
        for rank, value in values.items():
            if (value.shape, value.dtype) != (target.shape, target.dtype):
                raise Unpredictable
            self.counts["failed tensor overwritten"] += bool(
                target.fault(rank) and not faults[rank]
            )
            target.values[rank].copy_(value)
            if target.void.get(rank):
                if not is_sure(target.void[rank]):
                    raise Unpredictable
                target.memory.fail(rank, self.reading([target], rank) | unsure(faults[rank]))
            else:
                target.memory.overwrite(rank, target.cells, faults[rank])

    def _run_function(self, name, args, ranks):
        values, faults, order = {}, {}, next(self.clock)
        function = getattr(functions, name)
        for rank in ranks:
            faults[rank] = self.reading(_tensors_in(args), rank)
            local = _on(rank, args)
            with changed(functions, "played_rank", rank):
                try:
                    values[rank] = function(*local)
                except functions.Planned:
                    faults[rank] = self.failing(faults[rank], rank, order, "a function")
                    values[rank] = function(*local[:-2], (), 1)
        return values, faults

    def remote(self, name, *args):
        tensors = _tensors_in(args)
        first, writes = tensors[0], name in ("risky_write", "risky_update")
        self.access(tensors, writes=[first] * writes)
        if writes:
            _check_writable(first, [])
        values, faults = self._run_function(name, args, first.mesh.ranks)
        if name == "risky_pair":
            return [
                self.new(first.mesh, {r: v[at] for r, v in values.items()}, faults) for at in (0, 1)
            ]
        if name == "risky":
            return self.new(first.mesh, values, faults)
        if name == "risky_view":
            return Tensor(first.mesh, first.claim, values, faults)
        for rank, fault in faults.items():
            first.memory.fail(rank, fault)
        if name == "risky_write":
            return Future(self, None, GOOD.union(*faults.values()))
        return Tensor(first.mesh, first.claim, values, first.void)

    def later(self, tensor, *plan):
        self.access([tensor])
        values, faults = self._run_function("risky", (tensor, *plan), tensor.mesh.ranks)
        return Future(self, self.new(tensor.mesh, values), GOOD.union(*faults.values()))

    def probe(self, tensor, *plan, shard):
        self._check_fetch([tensor], anywhere=False)
        rank = tensor.mesh.rank_at(shard)
        values, faults = self._run_function("risky", (tensor, *plan), [rank])
        return Future(self, values[rank], faults[rank])

    # Communication

    def reduce(self, tree, dims, reduction="sum", scatter=False, out=None):
        sources, outs = _tensors_in([tree]), _tensors_in([out])
        if any(tensor.mesh is not sources[0].mesh for tensor in sources):
            raise Unpredictable
        mesh = sources[0].mesh
        dims = [dims] if isinstance(dims, str) else dims or mesh.names
        if not set(dims) <= set(mesh.names) or (
            (scatter or reduction == "stack") and len(dims) != 1
        ):
            raise Unpredictable
        results = [self._reduced(source, dims, reduction, scatter) for source in sources]
        for target, (values, _) in zip(outs, results, strict=False):
            _check_writable(target, [])
            if (target.shape, target.dtype) != (
                values[mesh.ranks[0]].shape,
                values[mesh.ranks[0]].dtype,
            ):
                raise Unpredictable
        self.access([*sources, *outs], writes=outs)
        if not outs:
            made = [self.new(mesh, values, faults) for values, faults in results]
            return made if isinstance(tree, list) else made[0]
        failed = any(any(faults.values()) for _, faults in results)
        for a, b in itertools.combinations(outs, 2):
            if a.memory is b.memory and (failed or set(a.cells) & set(b.cells)):
                raise Unpredictable
        for target, (values, faults) in zip(outs, results, strict=True):
            self._overwrite(target, values, faults)
        return out

    def reduce_(self, tree, dims, reduction="sum", scatter=False):
        return self.reduce(tree, dims, reduction, scatter, tree)

    def _reduced(self, tensor, dims, reduction, scatter):
        values, faults = {}, {}
        for rank in tensor.mesh.ranks:
            group = tensor.mesh.group(rank, dims)
            faults[rank] = GOOD.union(*(self.reading([tensor], member) for member in group))
            self.counts["failure crosses in a reduce"] += faults[rank] != tensor.fault(rank)
            parts = [tensor.values[member] for member in group]
            if scatter:
                if tensor.shape[:1] != (len(group),):
                    raise Unpredictable
                parts = [part[group.index(rank)] for part in parts]
            values[rank] = _combine(parts, reduction)
        return values, faults

    def slice_mesh(self, tensor, **coords):
        return Slice(tensor, tensor.mesh.slice(**coords))

    def to_mesh(self, tree, mesh, stream=None):
        sources = _slices_in(tree)
        for source in sources:
            for name, size in source.mesh.sizes.items():
                if size != mesh.sizes.get(name, 1):
                    raise Unpredictable
        objections = set()
        for source in sources:
            try:
                self.access([source.tensor], binding=not objections)
            except Raises as error:
                objections |= error.names
        if objections:
            self._loosen_claims()
        self.refuse(objections)
        made = []
        for source in sources:
            senders = {rank: source.mesh.rank_at(mesh.coords[rank]) for rank in mesh.ranks}
            values = {rank: source.tensor.values[sender] for rank, sender in senders.items()}
            faults = {
                rank: self.reading([source.tensor], sender) for rank, sender in senders.items()
            }
            self.counts["failure crosses in a to_mesh"] += any(faults.values())
            made.append(self.new(mesh, values, faults, stream))
        return made if isinstance(tree, list) else made[0]

    # Reading

    def _check_fetch(self, tensors, anywhere=True):
        if not self.task.block:
            return self.access(tensors, anywhere=anywhere)
        with changed(self.task, "block", None):
            try:
                self.access(tensors, anywhere=anywhere)
            except Raises as error:
                raise Raises("UsageError", *error.names) from None
        raise Raises("UsageError")

    def _fetch(self, tree, choose):
        """`choose` makes the result from a function that gives the tree at one mesh's rank."""
        slices = _slices_in(tree)
        self._check_fetch([part.tensor for part in slices])
        fault = GOOD.union(*(part.tensor.fault(r) for part in slices for r in part.mesh.ranks))

        def at(rank_in):
            values = [part.tensor.values[rank_in(part.mesh)].clone() for part in slices]
            return values if isinstance(tree, list) else values[0]

        return Future(self, choose(at), fault)

    def fetch_all(self, tree):
        positions = range(len(_slices_in(tree)[0].mesh.ranks))
        return self._fetch(tree, lambda at: [at(lambda m, i=i: m.ranks[i]) for i in positions])

    def fetch_shard(self, tree, **coords):
        return self._fetch(tree, lambda at: at(lambda mesh: mesh.rank_at(coords)))

    def ready(self, tree):
        return self._fetch(tree, lambda _: tree)

    def tolist(self, tensor):
        first, *others = self.fetch_all(tensor).result()
        if not all(torch.allclose(first, other, 0, 0, equal_nan=True) for other in others):
            raise Raises("RanksDisagree")
        return first.tolist()

    item = tolist

    async def abandon(self, future):
        future.check_awaitable()


_REFUSALS = ("UsageError", "Dropped", "Borrowed", "MutatingBorrow", "WrongMesh", "WrongStream")


def _tensors_in(args):
    flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    return [item for item in flat if isinstance(item, Tensor)]


def _slices_in(tree):
    leaves = tree if isinstance(tree, list) else [tree]
    return [leaf if isinstance(leaf, Slice) else Slice(leaf, leaf.mesh) for leaf in leaves]


def _on(rank, arg):
    if isinstance(arg, list | tuple):
        return type(arg)(_on(rank, item) for item in arg)
    return arg.values[rank] if isinstance(arg, Tensor) else arg


def _check_writable(target, sources):
    """Torch leaves a write undefined if its elements overlap each other, or a source's."""
    cells = set(target.cells)
    overlapping = (
        source.memory is target.memory and source is not target and cells & set(source.cells)
        for source in sources
    )
    if len(cells) < len(target.cells) or any(overlapping):
        raise Unpredictable


def _combine(parts, reduction):
    if reduction == "stack":
        return torch.stack(parts)
    first = parts[0]
    if reduction.startswith("b") and first.is_floating_point():
        raise Unpredictable
    if len(parts) > 2 and first.is_floating_point() and reduction in ("sum", "avg", "prod"):
        # Any order of folding must round alike, so nothing may round at all.
        stacked = torch.stack(parts).double()
        scaled = stacked.abs().clamp(min=1).prod(0) if reduction == "prod" else stacked * 16
        limit = 2**21 if first.dtype == torch.float32 else 2**50
        whole = stacked if reduction == "prod" else scaled
        if not (scaled.abs().max() < limit and torch.equal(whole, whole.round())):
            raise Unpredictable
    total = functools.reduce(FOLDS[reduction], parts).clone()
    if reduction != "avg":
        return total
    return (
        total / len(parts) if first.is_floating_point() else (total.double() / len(parts)).float()
    )
