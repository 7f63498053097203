"""The names that a program uses, on real workers."""

import asyncio
import contextlib
import functools
import math
import types

import torch

import amonarch
from random_programs import functions
from random_programs.model import MESHES, STREAMS, numbers


class Aborted(Exception):
    pass


def spread(mesh, shape, dtype, start):
    with amonarch.no_mesh.activate():
        values = _stacked(tuple(mesh.sizes.values()), shape, dtype, start)
    handle = amonarch.distribute(values, mesh, {name: at for at, name in enumerate(mesh.names)})
    return handle.view(shape) if mesh.names else handle


@functools.lru_cache(maxsize=64)
def _stacked(sizes, shape, dtype, start):
    values = [numbers(shape, dtype, start, at) for at in range(math.prod(sizes))]
    return torch.stack(values).view((*sizes, *shape))


def fresh(shape, dtype, start):
    """What `spread` gives, computed on the active mesh."""
    mesh, count = amonarch.get_active_mesh(), math.prod(shape)
    values = torch.arange(count, dtype=dtype).view(shape).add_(start)
    return values.add_(mesh.rank(mesh.names), alpha=count + 1)


async def abandon(future):
    """Waits for a moment, and gives up."""
    waiter = asyncio.ensure_future(future)
    await asyncio.sleep(0)
    waiter.cancel()
    await asyncio.gather(waiter, return_exceptions=True)


def coalesced(function):
    @functools.wraps(function)
    def call(*arguments):
        with amonarch.coalescing():
            return function(*arguments)

    return call


def _remote(name, propagate, **options):
    return amonarch.remote(getattr(functions, name), propagate=propagate, **options)


_BLOCKS = {"eager": lambda function: function, "coalesced": coalesced, "compiled": amonarch.compile}
_NAMES = {
    "risky": _remote("risky", lambda t, *_: t.clone()),
    "risky_pair": _remote("risky_pair", lambda t, u, *_: (u.clone(), t.clone())),
    "risky_write": _remote("risky_write", lambda *_: None, mutates="tensor"),
    "risky_update": _remote("risky_update", lambda t, *_: t.add_(3)),
    "risky_view": _remote("risky_view", lambda t, *_: t.unsqueeze(0)),
    "later": _remote("risky", None),
    "probe": _remote("risky", None).call_on_shard_and_fetch,
    **{"torch": torch, "spread": spread, "fresh": fresh, "abandon": abandon},
    **{name: amonarch.Stream(name) for name in STREAMS},
    **{
        name: getattr(amonarch, name)
        for name in ("reduce", "reduce_", "to_mesh", "fetch_all", "fetch_shard", "ready")
    },
}


class Real:
    """Runs each statement in the asyncio task that the program last switched to."""

    def __init__(self, mesh, mode):
        self.mode, self.mesh = mode, mesh
        self.names = _NAMES | {
            name: eval(source, {"mesh": mesh}) for name, source in MESHES.items()
        }
        self.names |= {
            name: getattr(self, name) for name in ("switch", "use", "begin", "end", "abort")
        }
        self.names["block"] = _BLOCKS[mode]
        self.tasks, self.number = {}, 0

    async def run(self, code):
        """The error that the statement raised, if any."""
        if self.number not in self.tasks:
            task = types.SimpleNamespace(
                inbox=asyncio.Queue(), scope=contextlib.ExitStack(), blocks=[]
            )
            self.tasks[self.number], task.serving = task, asyncio.create_task(self._serve(task))
        outcome = asyncio.get_running_loop().create_future()
        self.tasks[self.number].inbox.put_nowait((code, outcome))
        return await outcome

    async def _serve(self, task):
        with self.mesh.activate(), task.scope:
            while job := await task.inbox.get():
                try:
                    if isinstance(result := eval(job[0], self.names), types.CoroutineType):
                        await result
                    job[1].set_result(None)
                except Exception as error:
                    job[1].set_result(error)
            while task.blocks:
                task.blocks.pop().close()

    async def close(self):
        for task in self.tasks.values():
            task.inbox.put_nowait(None)
            await task.serving
        self.names.clear()

    def switch(self, number):
        self.number = number

    def use(self, mesh, stream):
        task = self.tasks[self.number]
        if not task.blocks:
            task.scope.close()
            task.scope.enter_context(mesh.activate())
            task.scope.enter_context(stream.activate())

    def begin(self):
        if self.mode != "eager":
            self.tasks[self.number].blocks.append(block := contextlib.ExitStack())
            block.enter_context(amonarch.coalescing())

    def end(self):
        if blocks := self.tasks[self.number].blocks:
            blocks.pop().close()

    def abort(self):
        if blocks := self.tasks[self.number].blocks:
            with contextlib.suppress(Aborted), blocks.pop():
                raise Aborted
