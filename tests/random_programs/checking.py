"""Runs a program on workers and on the model, a statement at a time, and compares the two."""

import ast
import asyncio
import contextlib
import functools
import gc
import re
import signal
import traceback
from collections import Counter

import torch

import amonarch
from random_programs import model as modelled
from random_programs.model import FILE, MODES, Model, Raises
from random_programs.real import Real
from random_programs.values import GOOD, Unpredictable

PATIENCE = 30
_FAILURES_READ = 3
_ISSUED_AT = re.compile(rf'issued the work at:\s+File "{FILE}", line (\d+)')


class Mismatch(AssertionError):
    """`kind` stays the same while a program shrinks."""

    def __init__(self, kind, detail=""):
        super().__init__(f"{kind}\n{detail}")
        self.kind, self.detail = kind, detail


class Hang(KeyboardInterrupt):
    """Of this class, so that neither asyncio nor a statement swallows it."""


class Statement:
    def __init__(self, node):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.node, self.code = node, compile(ast.Module([node], []), FILE, "exec", flags)
        inner = node.body[0] if isinstance(node, ast.With) else node
        targets = inner.targets if isinstance(inner, ast.Assign) else []
        stored = (part for target in targets for part in getattr(target, "elts", [target]))
        self.sets = [part.id for part in stored if isinstance(part, ast.Name)]
        self.awaits = (
            self.code.co_names if isinstance(getattr(inner, "value", None), ast.Await) else ()
        )

    def __str__(self):
        return f"line {self.node.lineno}: {ast.unparse(self.node)}"


@functools.lru_cache(maxsize=64)
def statements(source):
    return [Statement(node) for node in ast.parse(source).body]


class Checker:
    """`mesh` has dp=2 and tp=2. `counts` says what the programs have met so far."""

    def __init__(self, mesh):
        self.mesh, self.counts = mesh, Counter()
        gc.collect()
        self._baseline = self._settled_tensors()

    def check(self, source, modes=MODES):
        try:
            with _deadline():
                asyncio.run(self._compare_all(statements(source), modes))
                self._check_nothing_is_left()
        except Hang:
            raise Mismatch("hang", str(self.mesh.stacks().result(PATIENCE))) from None

    async def _compare_all(self, program, modes):
        for mode in modes:
            try:
                await self._compare(program, mode)
            except Mismatch as error:
                raise Mismatch(f"{mode}: {error.kind}", error.detail) from None

    def _settled_tensors(self):
        while True:
            ranks = self.mesh.status().result()
            if not any(rank.running for rank in ranks):
                return [rank.tensors for rank in ranks]

    def _check_nothing_is_left(self):
        for generation in (1, 2, 2, 2):  # freeing a tensor can expose another cycle
            gc.collect(generation)
            if (found := self._settled_tensors()) == self._baseline:
                return
        before, self._baseline = self._baseline, found
        raise Mismatch("tensors are left", f"the ranks had {before}, and have {found}")

    async def _compare(self, program, mode):
        real, model = Real(self.mesh, mode), Model(mode, self.counts)
        try:
            for statement in program:
                await self._step(statement, real, model)
            for source in _epilogue(model):
                await self._step(statements(source)[0], real, model)
            self.counts["runs compared to the end"] += 1
        except Unpredictable:
            self.counts["runs compared until undefined behaviour"] += 1
        finally:
            await real.close()

    async def _step(self, statement, real, model):
        for future in map(model.names.get, statement.awaits):
            if isinstance(future, modelled.Future):
                future.check_awaitable()
        error = await real.run(statement.code)
        found = error and type(error).__name__
        model.observed = {"raised": found}
        if isinstance(error, amonarch.RemoteException):
            line = _ISSUED_AT.search(str(error))
            model.observed["failure"] = (line and int(line[1]), error.rank)
        elif isinstance(error, amonarch.UsageError):
            model.observed["another task"] = "another task" in str(error)
        try:
            model.run(statement.code)
            expected = {None}
        except Raises as raises:
            expected = raises.names
        model.commit()
        if found not in expected:
            trace = "".join(traceback.format_exception(error)) if error else ""
            kind = sorted(re.sub(r" at .*", "", str(name)) for name in expected)
            raise Mismatch(f"{found} instead of {kind}", f"{statement}\n{expected}\n{trace}")
        if found:
            self.counts[f"raised {found}"] += 1
        with torch._C.DisableTorchFunction():
            for name in () if found else statement.sets:
                if not _same(real.names[name], model.names[name], real):
                    shown = f"{statement}\n{real.names[name]}\nis not\n{model.names[name]}"
                    raise Mismatch("wrong value", shown)


def _epilogue(model):
    """Ends the open blocks, and reads all that the program has left."""
    for number, task in list(model.tasks.items()):
        while task.block:
            yield from (f"switch({number})", "end()")
    futures = [
        n for n, v in model.names.items() if type(v) is modelled.Future and not v.was_cancelled
    ]
    good, failed, refused = {}, {}, {}
    for name, tensor in model.names.items():
        if isinstance(tensor, modelled.Tensor):
            faults = [tensor.fault(rank) for rank in tensor.mesh.ranks]
            if tensor.objections():
                refused[tensor.claim] = name
            elif not any(faults):
                good.setdefault(len(faults), []).append(name)
            else:
                failed[tensor.memory, *faults] = name
                if not all(faults):
                    coords = tensor.mesh.coords[tensor.mesh.ranks[faults.index(GOOD)]]
                    good.setdefault(1, []).append(f"{name}.slice_mesh({_keywords(coords)})")
    # A message costs more than all else, so good values share a fetch, and few failures are read.
    fetched = [f"[{', '.join(names)}]" for names in good.values()]
    fetched += [*failed.values()][-_FAILURES_READ:]
    yield from (f"fetch_all({name})" for name in refused.values())
    yield from (f"last{at} = fetch_all({tree})" for at, tree in enumerate(fetched))
    yield from (f"v = await {name}" for name in futures)
    yield from (f"v = await last{at}" for at in range(len(fetched)))


def _keywords(coords):
    return ", ".join(f"{name}={at}" for name, at in coords.items())


def _same(found, expected, real):
    if isinstance(expected, modelled.Tensor):
        (mesh,) = (name for name, mesh in expected.model.meshes.items() if mesh is expected.mesh)
        place = (real.names[mesh], expected.stream.name, expected.shape, expected.dtype)
        return (found.mesh, found.stream.name, found.shape, found.dtype) == place
    if isinstance(expected, torch.Tensor):
        alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        return alike and (
            torch.equal(found, expected) or _same(found.tolist(), expected.tolist(), real)
        )
    if isinstance(expected, list):
        alike = isinstance(found, list) and len(found) == len(expected)
        return alike and all(_same(a, b, real) for a, b in zip(found, expected, strict=True))
    if isinstance(expected, int | float | None):
        return found == expected or (found != found and expected != expected)
    return True  # a future, a borrow or a slice, which later statements look into


@contextlib.contextmanager
def _deadline():
    def expire(*_):
        raise Hang

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, PATIENCE)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def shrink(source, still_fails):
    """Removes lines while the failure stays. The model knows what any such program does."""
    lines = source.split("\n")
    for width in (16, 8, 4, 2, 1, 3, 1):
        for start in reversed(range(0, len(lines), 1 if width < 4 else width)):
            fewer = lines[:start] + lines[start + width :]
            with contextlib.suppress(SyntaxError):
                if (
                    len(fewer) < len(lines)
                    and statements(text := "\n".join(fewer))
                    and still_fails(text)
                ):
                    lines = fewer
    return "\n".join(lines)
