"""Global tensors are saved by their whole shape, and load into any mesh and sharding."""

import copy
import itertools
import json
import random

import psutil
import pytest
import safetensors.torch
import torch
from support import Gate, assert_same
from torch import nn

import amonarch
from amonarch import CheckpointError, distribute, fetch, load, save, shard
from amonarch.checkpoint import shards
from amonarch.checkpoint.tensor_files import box_shape, cut

SHARDINGS = [{}, {"dp": 0}, {"tp": 1}, {"dp": 1, "tp": 0}, {"dp": 0, "tp": 0}]


def stored_elements(path):
    files = map(safetensors.torch.load_file, path.glob("*/*.safetensors"))
    return sum(t.numel() for file in files for key, t in file.items() if key.isdigit())


def bytes_read(pids):
    return torch.tensor([psutil.Process(pid).io_counters().read_chars for pid in pids])


async def test_any_sharding_loads_into_any_other(mesh, tmp_path):
    wholes = [torch.randn(shape) for shape in [(7, 5), (1, 3), (0, 2), (130, 67)]]
    wholes.append(torch.randn(5, 3, 2, dtype=torch.complex64))
    await save([shard(wholes, mesh, **dims) for dims in SHARDINGS], tmp_path)
    assert stored_elements(tmp_path) == len(SHARDINGS) * (sum(map(torch.numel, wholes)) + 7 * 30)
    three = mesh.flatten("x").slice(x=slice(1, 4))
    for other, dims in [
        *((mesh, dims) for dims in SHARDINGS),
        (three, {"x": 0}),
        (three, {"x": 1}),
    ]:
        into = [shard([*map(torch.zeros_like, wholes)], other, **dims) for _ in SHARDINGS]
        await load(tmp_path, into=into)
        assert all(tensor.sharding == dims for tensor in itertools.chain(*into))
        assert_same(await fetch(into), [wholes] * len(SHARDINGS))


async def test_new_tensors_are_split_along_dimensions_of_the_saved_names(mesh, pair, tmp_path):
    whole = torch.randn(5, 6)
    await save(shard(whole, mesh, dp=1, tp=0), tmp_path, replicated="dp")
    for other, sharding in [(mesh, {"dp": 1, "tp": 0}), (mesh.flatten("tp"), {"tp": 0})]:
        loaded = await load(tmp_path, other)
        assert loaded.sharding == sharding
        assert_same(await fetch(loaded), whole)


async def test_partial_sums_and_views_are_stored_as_their_values(mesh, one, tmp_path):
    def tree(x):
        return [x.sum(0), x.t(), x.view(-1), x[:, 1:3], x.t().contiguous().flatten()]

    whole = torch.arange(20.0).view(5, 4)
    await save(tree(shard(whole, mesh, dp=0)), tmp_path)
    assert_same(await fetch(await load(tmp_path, one)), tree(whole))
    into = [tree(shard(torch.ones(5, 4), mesh, tp=0))[at] for at in range(5)]
    await load(tmp_path, into=into)
    assert_same(await fetch(into), tree(whole))


async def test_ranks_own_values_do_not_become_parts(pair, tmp_path):
    await save(distribute(torch.arange(8.0), pair, {"dp": 0}), tmp_path)
    with pytest.raises(CheckpointError, match=r"is split along 'dp'.*assemble"):
        load(tmp_path, into=shard(torch.zeros(4), pair, dp=0))


async def test_a_worker_reads_and_checks_only_what_it_needs(mesh, tmp_path):
    row, whole = mesh.flatten("x"), torch.randn(1024, 1024)
    await save(shard(whole, row, x=0), tmp_path)
    pids = [rank.pid for rank in await row.status()]
    for dim in (0, 1):
        into = await shard(torch.zeros_like(whole), row, x=dim)
        await load(tmp_path, into=into)  # which imports what it needs
        before = bytes_read(pids)
        await load(tmp_path, into=into)
        assert (bytes_read(pids) - before).max() < 1.05 * whole.nbytes / 4
        assert_same(await fetch(into), whole)

    (file,) = tmp_path.glob("*/0-2.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")  # in the last column
    loading = load(tmp_path, into=into)
    with pytest.raises(CheckpointError, match=r"0-2\.safetensors .* fails its checksum") as caught:
        await loading
    assert caught.value.rank == 3


def test_any_box_of_a_shard_is_read_right(tmp_path):
    choose, shapes = (
        random.Random(0),
        [(70_000,), (300, 131), (3, 50, 1, 77), (4000, 3), (9, 9, 9, 9)],
    )
    tensors = dict(enumerate(torch.randn(shape) for shape in shapes))
    shards.write(tmp_path, "file", tensors, {n: shards.checksums(t) for n, t in tensors.items()})
    with shards.opened(tmp_path, "file") as file:
        for (number, tensor), _ in itertools.product(tensors.items(), range(20)):
            box = tuple(range(*sorted(choose.sample(range(n + 1), 2))) for n in tensor.shape)
            file.read(number, tuple(tensor.shape), box, out := torch.empty(box_shape(box)))
            assert torch.equal(out, cut(tensor, box))


@pytest.mark.parametrize("spread", [[0], [0, 2], [0, "other"], [True, 0], {"0": 0, "1": 1}])
async def test_an_edited_spread(mesh, tmp_path, spread):
    await save(shard(torch.ones(2, 2), mesh, dp=0), tmp_path)
    document = json.loads((tmp_path / "manifest.json").read_text())
    document["tensors"][0]["spread"] = spread
    del document["sha256"]
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(CheckpointError, match="corrupt"):
        load(tmp_path, mesh)


@pytest.mark.parametrize("in_place", [True, False])
async def test_a_fresh_optimizer_resumes_on_another_mesh_with_its_parameters_sharding(
    mesh, pair, tmp_path, in_place
):
    start = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    batches = torch.randn(4, 7, 5)

    def build(mesh, name, dims):
        model = copy.deepcopy(start)
        for layer, dim in zip(model[::2], dims, strict=True) if mesh else ():
            layer.weight = nn.Parameter(shard(layer.weight.detach(), mesh, **{name: dim}))
        model = distribute(model, mesh) if mesh else model
        return model, torch.optim.AdamW(model.parameters(), lr=0.1), mesh

    def train(model, optimizer, mesh, batches):
        for batch in batches:
            model(distribute(batch, mesh) if mesh else batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def state(model, optimizer, _):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    local, first = build(None, "", ()), build(mesh.flatten("all"), "all", (0, 0))
    train(*local, batches)
    train(*first, batches[:2])
    await save(state(*first), tmp_path)
    model, optimizer, _ = second = build(pair, "dp", (0, 1))
    saved = await load(tmp_path, pair, into=state(*second) if in_place else None)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

    def is_split_alike():
        pairs = optimizer.state.items()
        return all(p.sharding == state["exp_avg_sq"].sharding for p, state in pairs)

    assert is_split_alike() == in_place
    train(*second, batches[2:])
    assert is_split_alike()
    torch.testing.assert_close(await amonarch.fetch(model.state_dict()), local[0].state_dict())


@pytest.mark.parametrize("fresh", [True, False])
async def test_a_resumed_optimizer_reads_its_counters_with_no_round_trip(pair, tmp_path, fresh):
    def step(model, optimizer):
        model.weight.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = shard(copy.deepcopy(local := nn.Linear(3, 5)), pair, dp=0)
    optimizer, theirs = (torch.optim.AdamW(m.parameters(), lr=0.1) for m in (model, local))
    for _ in range(3):
        step(local, theirs)
    with pair.activate():
        step(model, optimizer)
        await save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
        step(model, optimizer)
        optimizer = torch.optim.AdamW(model.parameters()) if fresh else optimizer
        into = [model.state_dict(), optimizer.state_dict()]
        optimizer.load_state_dict((await load(tmp_path / "saved", pair, into=into))[1])
        with Gate(tmp_path) as gate:  # a round trip would wait behind it for ever
            gate.hold(torch.ones(1))
            step(model, optimizer)
            step(model, optimizer)
    torch.testing.assert_close(await fetch(model.weight), local.weight)
