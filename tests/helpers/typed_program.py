"""A user's program, for mypy alone. Each `type: ignore` is a mistake that it must report."""

from typing import Any, assert_type

import torch.distributed as dist
from torch import Tensor, nn

import amonarch
from amonarch import DeviceMesh, Future, OpaqueRef, remote


@remote
def largest(t: Tensor, count: int) -> Tensor:
    return t.topk(count).values


@remote(mutates=["t"])
def clear(t: Tensor) -> int:
    return t.zero_().numel()


@remote(propagate="mocked")
def halves(t: Tensor) -> tuple[Tensor, Tensor]:
    return t / 2, t / 2


@remote(propagate=lambda t, group: t)
def summed(t: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(t, group=group)
    return t


@remote(propagate="cached")
def length(t: Tensor) -> int:
    return len(t)


@remote(propagate="inspect")
def log(text: str) -> int:
    return len(text)


@remote
def make() -> OpaqueRef[nn.Linear]:
    return OpaqueRef(nn.Linear(1, 1))


def scale(t: Tensor, by: float) -> Tensor:
    return t * by


def note(t: Tensor) -> None: ...


@amonarch.compile
def step(batch: Tensor) -> Tensor:
    return batch.sum()


@amonarch.compile(warmup=1)
def steps(batch: Tensor, *, count: int) -> list[Tensor]:
    return [batch] * count


@amonarch.remote_generator("loader.read")
def batches(pipe: Any, count: int) -> Any: ...


class Trainer:
    @amonarch.compile
    def step(self, batch: Tensor) -> Tensor:
        return batch

    @remote
    def count(self, batch: Tensor) -> int:
        return len(batch)


async def meshes() -> None:
    assert_type(await amonarch.local_mesh(dp=2), DeviceMesh)
    with amonarch.local_mesh({"dp": 2}, device="cpu") as blocking:
        assert_type(blocking, DeviceMesh)
    async with amonarch.listen_mesh("127.0.0.1:0", key="k", dp=2) as mesh:
        assert_type(mesh(dp=0).flatten("all"), DeviceMesh)
        assert_type((await mesh.status())[0].pid, int)
        assert_type(await (await mesh.debugger.next()).command("p x"), str)
    assert_type(amonarch.Simulator(dp=2).report().time, float)
    amonarch.local_mesh(dp="2")  # type: ignore[arg-type]


async def tensors(mesh: DeviceMesh, x: Tensor, handle: amonarch.Tensor) -> None:
    assert_type(await amonarch.fetch_shard(x), Tensor)
    assert_type(await amonarch.fetch_shard(handle, dp=1), Tensor)
    assert_type(await amonarch.fetch_shard(handle.slice_mesh(dp=0)), Tensor)
    assert_type(await amonarch.fetch_shard({"loss": x}), dict[str, Tensor])
    assert_type(await amonarch.fetch_shard(amonarch.slice_mesh([x], dp=0)), list[Tensor])
    assert_type(amonarch.fetch_shard((x, x)).result(), tuple[Tensor, Tensor])
    assert_type(await amonarch.fetch_all(handle), list[Tensor])
    assert_type(amonarch.inspect([x]), list[Tensor])
    assert_type(await amonarch.ready([x]), list[Tensor])
    assert_type(await handle.reduce("dp").to_mesh(mesh), amonarch.Tensor)
    assert_type(handle.slice_mesh(dp=0).to_mesh(mesh), amonarch.Tensor)
    assert_type(amonarch.to_mesh(amonarch.slice_mesh([x], dp=0), mesh), list[Tensor])
    assert_type(amonarch.reduce({"x": x}, "dp"), dict[str, Tensor])
    assert_type(amonarch.distribute(nn.Linear(1, 1), mesh), nn.Linear)
    assert_type(amonarch.Stream("s").borrow(x), tuple[amonarch.Tensor, amonarch.Borrow])
    assert_type(await amonarch.load("run", into={"x": x}), dict[str, Tensor])
    assert_type(amonarch.save(x, "run"), Future[None])
    amonarch.fetch_shard(x, dp="1")  # type: ignore[call-overload]
    amonarch.fetch_shard(x).item()  # type: ignore[attr-defined]
    amonarch.distribute(x, "dp")  # type: ignore[arg-type]


async def functions(mesh: DeviceMesh, x: Tensor) -> None:
    assert_type(await largest(x, 2), Tensor)
    assert_type(await clear(x), int)
    assert_type(halves(x), tuple[Tensor, Tensor])
    assert_type(summed(x, mesh.process_group("dp")), Tensor)
    assert_type(length(x), Future[int])
    assert_type(log("text"), Future[None])
    assert_type(await make(), OpaqueRef[nn.Linear])
    assert_type(remote(scale)(x, 2), Future[Tensor])
    assert_type(remote(scale, propagate="mocked")(x, by=2), Tensor)
    assert_type(remote(note, propagate="mocked")(x), Future[None])
    assert_type(remote("math.sqrt")(4), Any)
    assert_type(await halves.call_on_shard_and_fetch(x, shard={"dp": 1}), tuple[Tensor, Tensor])
    assert_type(await log.call_on_all_and_fetch("text"), list[int])
    assert_type(await Trainer().count(x), int)
    assert_type(batches(3), amonarch.Pipe)
    largest(x, "2")  # type: ignore[arg-type]
    largest(x, 2).sum()  # type: ignore[attr-defined]
    halves(x, x)  # type: ignore[call-arg]
    summed(x, "dp")  # type: ignore[arg-type]
    log.call_on_all_and_fetch(1)  # type: ignore[arg-type]
    Trainer().count("x")  # type: ignore[arg-type]
    batches("3")  # type: ignore[arg-type]


def recordings(x: Tensor) -> None:
    assert_type(step(x), Tensor)
    assert_type(steps(x, count=2), list[Tensor])
    assert_type(Trainer().step(x), Tensor)
    step("x")  # type: ignore[arg-type]
    steps(x)  # type: ignore[call-arg]
    Trainer().step(1)  # type: ignore[arg-type]
