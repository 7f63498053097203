"""`save` and `load`, against local torch."""

import asyncio
import collections
import copy
import errno
import json
import math
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import ROOT, Gate, assert_same, eventually, fail_on, is_gone, per_rank, start_script
from torch import nn

import amonarch
from amonarch import CheckpointError, distribute, fetch_all, fetch_shard, load, save
from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import manifest, shards

FIXTURE = ROOT / "tests/fixtures/checkpoint_v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "checkpoint"


def ranked(mesh, base=0.0):
    """A tensor that differs on every rank, and each rank's value."""
    values = [torch.arange(3.0) + 10 * rank + base for rank in range(mesh.size())]
    return per_rank(mesh, values), values


def files_in(path):
    return sorted(path.glob("shards-*/*.safetensors"))


def folders_in(path):
    return sorted(path.glob("shards-*"))


async def saved_values(path, mesh):
    return await fetch_all(await load(path, mesh))


def edit_manifest(path, edit):
    document = json.loads((path / "manifest.json").read_text())
    edit(document)
    (path / "manifest.json").write_text(json.dumps(document))


def hold_writing(mesh, gate):
    """Holds the stream on which the mesh's ranks write checkpoints."""
    with amonarch.Stream("amonarch.checkpoint").activate(), mesh.activate():
        return gate.hold(torch.zeros(1))


# What survives


async def test_each_rank_writes_a_safetensors_file_and_reads_it_back(mesh, path):
    x, values = ranked(mesh)
    assert await save({"x": x}, path) is None
    assert_same([safetensors.torch.load_file(file)["0"] for file in files_in(path)], values)
    assert sorted(os.listdir(path)) == ["manifest.json", folders_in(path)[0].name]
    with mesh.activate():
        loaded = await load(str(path))
    assert loaded["x"].mesh is mesh
    assert_same(await fetch_all(loaded["x"]), values)


@pytest.mark.parametrize("with_remote", [True, False])
async def test_plain_values_keep_their_types(one, path, with_remote):
    plain = {
        "numbers": [0, -(10**40), 1.0, -0.0, 1e-320, math.nan, math.inf, -math.inf, True],
        "others": (None, "", "é\ud800\n", b"\0\xff", torch.bfloat16, (), [], {}),
        3: {"3": "string", 3: "integer", (1, "a"): "tuple", None: 0, 0.5: 1},
        "ordered": collections.OrderedDict(b=1, a=2),
        "milestones": collections.Counter([30, 80]),
        "lookalike": {"tensor": 0},
    }
    locals_ = [torch.tensor(7.0), torch.get_rng_state(), torch.rand(2, 3).t(), torch.empty(0, 2)]
    await save([plain, locals_, ranked(one)[0] if with_remote else None], path)
    json.loads((path / "manifest.json").read_text(), parse_constant=pytest.fail)
    loaded = await load(path, one)
    assert repr(loaded[0]) == repr(plain)
    assert {type(tensor) for tensor in loaded[1]} == {torch.Tensor}
    assert_same(loaded[1], locals_)


async def test_every_dtype_and_layout(one, path):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.uint16, torch.uint64, torch.float16, torch.bfloat16, torch.float64]
    dtypes += [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]
    typed = [torch.arange(3).to(dtype) for dtype in dtypes]
    base = torch.randn(4, 6, dtype=torch.complex128)

    def views(z):
        x = z.real
        yield from (z.conj(), z.conj().imag, z[0, 0], z[:0], x.t(), x[1:, ::2], x[0], x[1])
        yield from (x[0].expand(3, 6), x[:, :0], x[2, 3])

    await save([distribute(typed, one), [*views(distribute(base, one))], [*views(base)]], path)
    loaded = await fetch_shard(await load(path, one))
    assert [t.dtype for t in loaded[0]] == dtypes
    assert_same([t.view(torch.uint8) for t in loaded[0]], [t.view(torch.uint8) for t in typed])
    assert_same(loaded[1], [*views(base)])
    assert_same(loaded[2], [*views(base)])


def tied_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


async def test_tied_tensors_are_stored_once_and_stay_tied(one, path):
    local, step = tied_model(), torch.tensor(1.0)
    state = distribute(copy.deepcopy(local), one).state_dict()
    await save([state, step, step.detach()], path)
    assert sum(map(str.isdigit, safetensors.torch.load_file(files_in(path)[0]))) == len(state) - 1
    loaded, first, second = await load(path, one)
    assert loaded["0.weight"] is loaded["2.weight"] and first is second
    assert loaded._metadata == local.state_dict()._metadata
    assert_same(await fetch_shard(loaded), local.state_dict())


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "make",
    [
        object,
        set,
        containing_itself,
        lambda: nn.Linear(1, 1),
        lambda: collections.defaultdict(list),
        lambda: collections.namedtuple("Pair", "a b")(1, 2),
        lambda: {torch.ones(1): 1},
        lambda: {(1, math.nan): 1},
        lambda: 1 << 20000,
        lambda: torch.ones([1] * 65),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
    ],
)
def test_anything_else_is_refused_at_the_call_by_its_path(one, path, make):
    with pytest.raises(amonarch.UsageError, match=r"tree\['a'\]\[1\]"):
        save({"a": [ranked(one)[0], make()]}, path)
    assert not path.exists()


def test_other_mistakes_are_refused_at_the_call(pair, path):
    x, _ = ranked(pair)
    with pytest.raises(ValueError, match="unknown dimension 'tp'"):
        save(x, path, replicated="tp")
    with pytest.raises(amonarch.UsageError, match="coalescing"), amonarch.coalescing():
        save(x, path)
    with pytest.raises(amonarch.UsageError, match="distribute"):
        save([x, bytes(manifest.MAX_BYTES)], path)
    with pytest.raises(TypeError, match="into="):
        load(path, {"x": x})
    x.drop()
    with pytest.raises(amonarch.Dropped, match=r"tree\['x'\]"):
        save({"x": x}, path)
    assert not path.exists()


# Meshes and streams


async def test_replicated_values_are_stored_once_and_load_on_any_size(mesh, path):
    whole = torch.randn(4).index_fill(0, torch.tensor(0), math.nan)
    await save(distribute(whole, mesh, {"tp": 0}), path, replicated=["dp"])
    low, high = whole.chunk(2)
    assert len(files_in(path)) == 2
    assert_same(await saved_values(path, mesh), [low, high, low, high])
    assert_same(await saved_values(path, mesh.slice(dp=1)), [low, high])
    assert_same(await saved_values(path, mesh.rename(dp="tp", tp="dp")), [low, low, high, high])

    await save(distribute(whole, mesh.slice(tp=1)), path, replicated="dp")
    assert len(files_in(path)) == 1
    assert_same(await saved_values(path, mesh.flatten("dp")), [whole] * 4)


async def test_replicas_that_differ_are_not_saved(mesh, path):
    x, values = ranked(mesh)
    await save(x, path)
    tree = {"same": distribute(torch.ones(2), mesh), "differs": x}
    with pytest.raises(amonarch.RanksDisagree, match=r"tree\['differs'\].*rank 0.*rank 2 \(dp=1"):
        await save(tree, path, replicated="dp")
    assert_same(await saved_values(path, mesh), values)


async def test_a_mesh_that_does_not_fit(mesh, pair, one, path):
    await save({"x": ranked(pair)[0]}, path)
    for other in (mesh, one, mesh.flatten("dp"), pair.rename(dp="pp")):
        with pytest.raises(CheckpointError, match=r"does not fit tree\['x'\].*mesh of dp=2"):
            await load(path, other)
    with pytest.raises(amonarch.UsageError, match="pass a mesh"):
        await load(path)


async def test_a_tree_spans_meshes_and_streams(mesh, path):
    side = amonarch.Stream("side")

    def make(base):
        first, second = ranked(mesh.slice(dp=0), base), ranked(mesh.slice(dp=1), base + 1)
        with side.activate():
            third, fourth = ranked(mesh, base + 2), ranked(mesh.slice(dp=0), base + 3)
        return zip(first, second, third, fourth, strict=True)

    (tree, values), (into, _) = make(0), make(100)
    await save(tree, path)
    await load(path, into=into)
    assert_same([await fetch_all(tensor) for tensor in into], values)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
async def test_inside_activate_and_with_a_borrowed_tensor(pair, path, mode):
    step, side = torch.tensor(4.0), amonarch.Stream("side")
    with mode():
        x, values = ranked(pair)
        count = torch.tensor(0.0)
        with pair.activate():
            remote_count = torch.tensor(0.0)
    lent, borrow = side.borrow(x)
    with pair.activate(), mode():
        with borrow:
            saving = save([lent, step, step], path)
        x.zero_()
        await saving
        assert type((await load(path))[1]) is torch.Tensor
    await load(path, into=[x, count, remote_count])
    assert (count.item(), remote_count.item()) == (4, 4)
    assert_same(await fetch_all(x), values)


# Order


async def test_values_are_those_at_the_call_and_training_goes_on(pair, path, tmp_path):
    x, values = ranked(pair)
    step, history = torch.tensor(1), [1]
    with Gate(tmp_path) as gate:
        hold_writing(pair, gate)
        saving = save([x, step, history], path)
        x += 1
        step += 1
        history.append(2)
        assert_same(await fetch_shard(x.reduce("dp")), values[0] + values[1] + 2)
        x.drop()
        assert not saving.done()
    await saving
    assert_same(await saved_values(path, pair), [[v, torch.tensor(1), [1]] for v in values])


async def test_saving_and_loading_draw_no_random_numbers_and_keep_nothing(mesh, path, live_tensors):
    before = torch.get_rng_state()
    saving = save(ranked(mesh)[0], path)
    await saving
    await load(path, mesh)
    assert_same(torch.get_rng_state(), before)
    eventually(lambda: live_tensors() == [0] * 4)


async def test_a_save_being_written_leaves_the_workers_generator_to_others(one, path, tmp_path):
    def hold_next_write(_):
        write = shards.write

        def held(*args):
            shards.write = write
            gate.wait()
            write(*args)

        shards.write = held

    def draw(_):
        torch.manual_seed(5)
        return torch.rand(3)

    x, _ = ranked(one)
    with Gate(tmp_path) as gate:
        await amonarch.remote(hold_next_write).call_on_shard_and_fetch(x)
        saving = save(x, path)
        eventually(gate.reached)
        assert_same(await amonarch.remote(draw).call_on_shard_and_fetch(x), draw(None))
    await saving


async def test_a_cancelled_save_commits(pair, path):
    x, values = ranked(pair)
    save(x, path).cancel()
    eventually((path / "manifest.json").exists)
    assert_same(await saved_values(path, pair), values)


async def test_saves_and_loads_in_flight_keep_the_programs_order(mesh, path, tmp_path):
    slow, fast = mesh.slice(dp=0), mesh.slice(dp=1)
    (early, early_values), (late, late_values) = ranked(slow), ranked(fast, 100)
    with Gate(tmp_path) as gate:
        futures = [save(gate.hold(early), path), load(path, slow), save(late, path)]
        futures += [save({"late": late}, path), load(path, fast)]
        assert not any(future.done() for future in futures)
    _, first, _, _, second = await asyncio.gather(*futures)
    assert_same(await fetch_all(first), early_values)
    assert_same(await fetch_all(second["late"]), late_values)
    assert_same(await saved_values(path, fast), [{"late": value} for value in late_values])
    assert len(folders_in(path)) == 1


async def test_a_save_waits_for_a_load_that_has_yet_to_read(mesh, path, tmp_path):
    reader, writer = mesh.slice(dp=0), mesh.slice(dp=1)
    x, values = ranked(writer)
    await save(x, path)
    with Gate(tmp_path) as gate:
        gate.hold(ranked(reader)[0])
        loading, saving = load(path, reader), save(x + 1, path)
        with pytest.raises(TimeoutError):
            saving.result(timeout=0.3)
    assert_same(await fetch_all(await loading), values)
    await saving


async def test_a_failing_save_fails_a_load_of_it_but_not_the_next_save(pair, path, tmp_path):
    x, values = ranked(pair)
    with Gate(tmp_path) as gate:
        failing = [save(fail_on(2, gate.hold(x)), path), load(path, pair)]
        later = save(x, path)
    await later
    for future in failing:
        with pytest.raises(ValueError, match="planned failure"):
            await future
    assert_same(await saved_values(path, pair), values)


# Atomicity


async def test_a_failed_value_leaves_the_previous_checkpoint(mesh, path):
    x, values = ranked(mesh)
    await save(x, path)
    for _ in range(2):
        with pytest.raises(ValueError, match="planned failure on 3"):
            await save([x + 1, fail_on(3, x)], path)
        assert_same(await saved_values(path, mesh), values)
        assert len(folders_in(path)) == 2  # leftovers do not pile up
    await save(x, path)
    assert len(folders_in(path)) == 1


async def test_a_full_disk_leaves_the_previous_checkpoint(pair, path):
    x, values = ranked(pair)
    await save(x, path)
    large = distribute(torch.ones(1 << 20), pair, {"dp": 0})
    pid = (await pair.status())[1].pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            await save(large, path)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
    assert_same(await saved_values(path, pair), values)
    assert len(files_in(path)) == 3  # the half-written file is gone


@pytest.mark.parametrize("failing_sync", range(4))
def test_a_commit_that_stops_at_any_step_leaves_a_whole_checkpoint(path, monkeypatch, failing_sync):
    save("old", path)
    syncs = iter(range(4))

    def fsync(_):
        if next(syncs) == failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save("new", path)
    assert load(path).result() == ("new" if failing_sync == 3 else "old")
    assert (path / manifest.read(path).folder).is_dir()


def test_a_save_that_another_controller_overtook_does_not_commit(path):
    folder = f"shards-{'0' * 32}"
    disk.prepare(str(path), folder)
    save("theirs", path)
    with pytest.raises(CheckpointError, match="one controller at a time"):
        disk.commit(str(path), folder, [], b"ours")
    assert load(path).result() == "theirs"


async def test_files_that_are_not_ours_stay(one, path, tmp_path):
    x, _ = ranked(one)
    await save(x, path)
    (path / "shards-backup").mkdir()
    (path / f"shards-{'a' * 32}").symlink_to(tmp_path)
    theirs = [path / "notes.txt", path / "model.safetensors", files_in(path)[0].parent / "README"]
    theirs += [path / "shards-backup" / "0-0.safetensors", tmp_path / "0-0.safetensors"]
    for file in theirs:
        file.write_text("mine")
    await save(x, path)
    assert [file.read_text() for file in theirs] == ["mine"] * len(theirs)

    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError, match="another directory"):
        await save(x, tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text()) == {"name": "a web app"}


async def test_close_finishes_unawaited_saves_and_raises_an_unseen_failure(pair, path, tmp_path):
    (tmp_path / "file").touch()
    own = await amonarch.local_mesh(dp=2, device="cpu")
    try:
        x, values = ranked(own)
        with pytest.raises(amonarch.WrongMesh, match="started separately"):
            save([x, ranked(pair)[0]], path)
        save(x + 1, path)
        save(x, tmp_path / "file/run")
        save(x, path)
    finally:
        with pytest.raises(FileExistsError, match=r"save\(x, tmp_path / .file/run.\)"):
            await own.close()
    assert_same(await saved_values(path, pair), values)


async def test_a_killed_worker_or_controller_leaves_the_previous_checkpoint(pair, path, tmp_path):
    x, values = ranked(pair)
    await save(x, path)
    source = f"""
        import glob, os, signal, time, torch, amonarch
        from amonarch.checkpoint import shards

        def stall_in_write(_):
            shards.write = lambda *_: time.sleep(100)

        def start_saving(mesh):
            before = set(glob.glob("{path}/*/*.safetensors"))
            saving = amonarch.save(amonarch.shard(torch.ones(3), mesh, dp=0), "{path}")
            while not set(glob.glob("{path}/*/*.safetensors")) - before:
                time.sleep(0.005)
            return saving

        with amonarch.local_mesh(dp=3, device="cpu") as mesh:
            pids = [rank.pid for rank in mesh.status().result()]
            stalled = mesh.slice(dp=slice(1, 3)).rank()
            amonarch.remote(stall_in_write).call_on_all_and_fetch(stalled).result()
            saving = start_saving(mesh.slice(dp=slice(0, 2)))
            os.kill(pids[1], signal.SIGKILL)
            print(type(saving.exception()).__name__, *pids)
            start_saving(mesh.slice(dp=slice(0, 3, 2)))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with start_script(tmp_path, source) as process:
        try:
            stdout, stderr = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL, stderr
    error, *pids = stdout.split()
    assert error == "WorkerLost"
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))
    assert len(folders_in(path)) == 2
    assert_same(await saved_values(path, pair), values)
    await save(x, path)
    assert len(folders_in(path)) == 1


# Filling a tree


async def test_a_compiled_step_warms_up_again_after_a_rollback_to_no_state(one, path):
    model, x = distribute([nn.Linear(2, 1), torch.ones(1, 2)], one)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @amonarch.compile(warmup=1)
    def step():
        model.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    await save([model.state_dict(), optimizer.state_dict()], path)
    runs = []
    for _ in range(2):
        step(), step(), step(), step()
        runs.append(await fetch_shard(model.state_dict()))
        loaded = await load(path, into=[model.state_dict(), optimizer.state_dict()])
        optimizer.load_state_dict(loaded[1])
    torch.testing.assert_close(*runs)


async def test_rolling_back_keeps_a_parameter_group_that_was_added_since(one, path):
    def start(put):
        torch.manual_seed(0)
        model, x = put(nn.Linear(2, 1)), put(torch.ones(1, 2))
        optimizer = torch.optim.Adam([model.weight])

        def train():
            model.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

        train()
        return model, optimizer, train

    model, optimizer, train = start(lambda tree: distribute(tree, one))
    await save([model.state_dict(), optimizer.state_dict()], path)
    optimizer.add_param_group({"params": [model.bias], "lr": 0.5})
    train(), train()
    loaded = await load(path, into=[model.state_dict(), optimizer.state_dict()])
    optimizer.load_state_dict(loaded[1])
    train()
    local, optimizer, train = start(lambda tree: tree)
    optimizer.add_param_group({"params": [local.bias], "lr": 0.5})
    train()
    torch.testing.assert_close(await amonarch.fetch_shard(model.state_dict()), local.state_dict())


async def test_into_fills_in_place_at_that_point_of_the_program(pair, path):
    source = tied_model()
    await save([distribute(copy.deepcopy(source), pair).state_dict(), torch.tensor(5), 0.1], path)
    model, step = distribute(tied_model(), pair), torch.tensor(0)
    into = [model.state_dict(keep_vars=True), step, 0.9]
    loading = load(path, into=into)
    doubled = model[0].weight * 2
    assert step == 5
    state, loaded_step, rate = await loading
    assert state["0.weight"] is model[0].weight and loaded_step is step and rate == 0.1
    assert model[0].weight.requires_grad and model[0].weight.is_leaf
    assert_same(await fetch_shard(doubled), source[0].weight * 2)
    assert_same(await fetch_all(model.state_dict()), [source.state_dict()] * 2)


async def test_into_heals_tensors_that_had_failed(pair, path):
    x, values = ranked(pair)
    await save([x, x, torch.tensor(3.0)], path)
    into = [fail_on(2, x), fail_on(0, x), fail_on(2, x.sum())]
    for tensor in into:
        with pytest.raises(ValueError, match="planned failure"):
            await tensor
    await load(path, into=into)
    assert_same(await fetch_all(into), [[value, value, torch.tensor(3.0)] for value in values])


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (lambda x: {"c": x[:2].clone()}, CheckpointError, r"into\['c'\] has shape \(2,\)"),
        (lambda x: {"c": x.double()}, CheckpointError, "has dtype torch.float64"),
        (lambda x: {}, CheckpointError, r"tree\['c'\], which is missing from `into`"),
        (lambda x: {"c": x + 1, "d": x + 1}, CheckpointError, "missing from the checkpoint"),
        (lambda x: {"c": x}, CheckpointError, "tied"),
        (lambda x: {"c": x.slice_mesh(dp=0).to_mesh(x.mesh(dp=0))}, CheckpointError, "not fit"),
        (lambda x: {"c": x.sum().expand(3)}, amonarch.UsageError, "expanded"),
        (lambda x: {"c": torch.ones(3)}, amonarch.LocalTensor, "is local"),
        (lambda x: {"c": nn.ReLU()}, amonarch.UsageError, "state_dict"),
        (lambda x: {"c": amonarch.Stream("side").borrow(x + 1)[0]}, amonarch.MutatingBorrow, "'c'"),
    ],
)
async def test_into_is_checked_before_anything_is_written(pair, path, last, error, message):
    x, values = ranked(pair)
    await save({"a": torch.tensor(1), "b": x + 1, "c": x + 2}, path)
    step = torch.tensor(0)
    with pytest.raises(error, match=message):
        await load(path, into={"a": step, "b": x} | last(x))
    assert step == 0
    assert_same(await fetch_all(x), values)


class Run:
    """Data-parallel AdamW on `mesh`, or the same locally."""

    def __init__(self, mesh, seed):
        torch.manual_seed(seed)
        self.mesh = mesh
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        if mesh:
            distribute(self.model, mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (seed + 1))

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def train(self, steps):
        losses = []
        for step in steps:
            x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
            x = distribute(x, self.mesh, {"dp": 0}) if self.mesh else x
            loss = (self.model(x) - x.sum(1, keepdim=True)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            if self.mesh:
                amonarch.reduce_([p.grad for p in self.model.parameters()], "dp", "avg")
                loss = loss.detach().reduce("dp", "avg")
            self.optimizer.step()
            losses.append(loss.detach())
        return amonarch.inspect(torch.stack(losses))


async def test_adamw_resumes_to_the_same_losses(mesh, pair, path):
    run = Run(pair, seed=0)
    run.train(range(3))
    saving = save(run.state(), path, replicated="dp")
    undisturbed = run.train(range(3, 6))
    await saving
    torch.testing.assert_close(undisturbed, Run(None, seed=0).train(range(6))[3:])

    await load(path, into=run.state())
    assert_same(run.train(range(3, 6)), undisturbed)

    fresh = Run(mesh.flatten("dp"), seed=1)
    with pytest.raises(CheckpointError, match="Pass a mesh too"):
        await load(path, into=fresh.state())
    state = await load(path, fresh.mesh, into=fresh.state())
    fresh.optimizer.load_state_dict(state["optimizer"])
    torch.testing.assert_close(fresh.train(range(3, 6)), undisturbed)


@pytest.mark.parametrize("loads_state_dict", [True, False])
@pytest.mark.parametrize(
    "optimizer_of",
    [lambda p: torch.optim.Adam(p, lr=0.1), lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9)],
)
async def test_rolling_back_forgets_state_that_an_optimizer_made_since(
    one, path, optimizer_of, loads_state_dict
):
    def build(put):
        torch.manual_seed(0)
        model = put(nn.ModuleList([nn.Linear(2, 1) for _ in range(2)]))
        return model, optimizer_of(model.parameters()), put(torch.ones(1, 2))

    def train(model, optimizer, x, heads):
        for head in heads:
            optimizer.zero_grad()
            model[head](x).square().sum().backward()
            optimizer.step()

    def state(model, optimizer, _):
        return [model.state_dict(), optimizer.state_dict()]

    local = build(lambda tree: tree)
    live, other = (build(lambda tree: distribute(tree, one)) for _ in range(2))
    train(*local, [0, 0, 1, 0])
    train(*live, [0, 0])
    await save(state(*live), path)
    train(*live, [1, 1, 0])
    with pytest.raises(CheckpointError, match="missing from the checkpoint"):
        load(path, into=[*state(*live), live[2]])
    assert all(live[1].state.values())  # a refused load has removed nothing
    loaded = await load(path, into=state(*live))
    if loads_state_dict:
        live[1].load_state_dict(loaded[1])
    train(*other, [1])  # it has state that was not saved, and lacks what was
    other[1].load_state_dict((await load(path, one, into=state(*other)))[1])
    for job in (live, other):
        train(*job, [1, 0])
        torch.testing.assert_close(await fetch_shard(job[0].state_dict()), local[0].state_dict())


async def test_an_optimizer_of_other_parameters_is_not_rolled_back(path):
    def stepped(count):
        parameters = [torch.ones(1, requires_grad=True) for _ in range(count)]
        sum(parameters).backward()
        optimizer = torch.optim.Adam(parameters)
        optimizer.step()
        return optimizer.state_dict()

    await save(stepped(1), path)
    with pytest.raises(CheckpointError, match="missing from the checkpoint"):
        load(path, into=stepped(2))


# Damage


def test_no_damaged_byte_of_a_manifest_changes_what_is_loaded(path):
    tree = {"step": torch.tensor(3), "rate": 0.25, "seen": (17, True, b"ab", "text")}
    save(tree, path)
    file, refused = path / "manifest.json", 0
    text = file.read_bytes()
    for at in range(len(text)):
        file.write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        try:
            assert repr(load(path).result()) == repr(tree)
        except CheckpointError:
            refused += 1
    assert refused >= len(text) - len("sha256")
    file.write_text(json.dumps(json.loads(text) | {"note": "mine"}, indent=2, sort_keys=True))
    assert repr(load(path).result()) == repr(tree)


async def test_a_shards_header_is_checked_without_its_values(one, path):
    await save([ranked(one)[0], distribute(torch.arange(2), one)], path)
    saved, (file,) = manifest.read(str(path)), files_in(path)
    arguments = str(path), f"{saved.folder}/{file.name}"

    def read():
        values = [torch.empty(entry.shape, dtype=entry.dtype) for entry in saved.tensors]
        with shards.opened(*arguments) as shard:
            for number, value in enumerate(values):
                shard.read(number, tuple(value.shape), (range(len(value)),), value)
        return values

    text, values = file.read_bytes(), read()
    for at in range(len(text)):
        file.write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        with pytest.raises(CheckpointError, match=file.name):
            read()
    assert_same(values, [torch.arange(3.0), torch.arange(2)])

    huge = 1 << 40  # a sparse file, which no process here could read or map
    stored = {"dtype": "U8", "shape": [huge], "data_offsets": [0, huge]}
    header = json.dumps({"__metadata__": {"name": arguments[1], "sha256.0": ""}, "0": stored})
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    os.truncate(file, 8 + len(header) + huge)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (huge // 2, before[1]))
    try:
        with shards.opened(*arguments) as shard:
            shard.locate(0, torch.uint8, (huge,))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        file.unlink()


async def test_a_path_need_not_be_utf_8(one, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    x, values = ranked(one)
    await save(x, path)
    assert_same(await saved_values(path, one), values)
    file = files_in(path)[0]
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="fails its checksum"):
        await load(path, one)


def replace_with(make):
    def damage(file):
        outside = file.rename(file.parents[3] / "outside")
        make(file, outside)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: os.truncate(file, file.stat().st_size - 1), "is truncated"),
        (lambda file: os.truncate(file, 0), "is truncated"),
        (lambda file: file.write_bytes(b"\xff" * 64), "is truncated or corrupt"),
        (Path.unlink, "is missing"),
        (lambda file: shutil.copy(file.with_name("0-0.safetensors"), file), "belongs to another"),
        (replace_with(lambda file, _: os.mkfifo(file)), "is missing"),
        (replace_with(Path.symlink_to), "is behind a symbolic link"),
    ],
)
async def test_a_damaged_file_is_named_and_nothing_is_written(pair, path, damage, message):
    x, values = ranked(pair)
    await save(x + 1, path)
    damage(files_in(path)[1])
    with pytest.raises(CheckpointError, match=rf"0-1\.safetensors .* {message}"):
        await load(path, into=x)
    assert_same(await fetch_all(x), values)


async def test_a_flipped_bit_fails_the_checksum(pair, path):
    await save(ranked(pair)[0], path)
    file = files_in(path)[1]
    *most, last = file.read_bytes()
    file.write_bytes(bytes([*most, last ^ 1]))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        await load(path, pair)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=3, tensors="changed"), "version 3, which is newer"),
        (lambda d: d.update(format="other"), "corrupt.*'format'"),
        (lambda d: d.pop("tree"), "corrupt.*lacks 'tree'"),
        (lambda d: d.update(folder="../elsewhere"), "corrupt.*'folder'"),
        (lambda d: d.update(folder=d["folder"] + "/../.."), "corrupt.*'folder'"),
        (lambda d: d.update(tree={"tensor": -1}), "corrupt.*'tree'"),
        (lambda d: d.update(tree={"pickle": "x"}), "corrupt.*unknown kind"),
        (lambda d: d.update(tree={"dict": [[[], 1]]}), "corrupt"),
        (lambda d: d.update(meshes=[]), "corrupt.*'mesh'"),
        (lambda d: d.update(meshes=[[["tp", 10**15]]]), "does not fit"),
        (lambda d: d["tensors"][0].update(dtype="load"), "dtype 'load'"),
        (lambda d: d["tensors"][0].update(shape=[-1]), "corrupt.*'shape'"),
        (lambda d: d["tensors"][0].update(shape=[1 << 50]), "where the manifest has"),
        (lambda d: d["tensors"][0].update(shape=[1 << 50], data=""), "corrupt.*'data'"),
    ],
)
def test_an_edited_manifest(mesh, path, edit, message):
    shutil.copytree(FIXTURE, path)
    edit_manifest(path, edit)
    with pytest.raises(CheckpointError, match=message):
        load(path, mesh)


async def test_a_missing_or_unreadable_manifest(one, path):
    x, values = ranked(one)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        await load(path, one)
    await save(x + 1, path)
    file = path / "manifest.json"
    for text in (file.read_bytes()[:-9], b"", b"[]", b"\xff\xfe\0", b"[" * 100_000):
        file.write_bytes(text)
        with pytest.raises(CheckpointError, match="corrupt or truncated"):
            await load(path, one)
    os.truncate(file, manifest.MAX_BYTES + 1)
    with pytest.raises(CheckpointError, match="larger than"):
        await load(path, one)
    await save(x, path)
    assert_same(await saved_values(path, one), values)


# The stored format


def fixture_tree(place):
    """What tests/fixtures/checkpoint_v1 holds. `place` puts a tensor's chunks along tp."""
    weight = place(torch.arange(8.0).view(4, 2))
    model = collections.OrderedDict(weight=weight, tied=weight)
    model._metadata = {"": {"version": 1}}
    others = [place(torch.tensor([1 + 2j, 3 - 4j])), place(torch.ones(2, dtype=torch.bfloat16))]
    plain = (None, True, 2, 0.5, math.inf, "text", b"\0", torch.float16, collections.Counter([3]))
    return {"model": model, 0: others, "step": torch.tensor(7), "plain": plain}


async def test_version_1_still_loads(mesh, path):
    loaded = await load(FIXTURE, mesh)
    assert loaded["model"]["tied"] is loaded["model"]["weight"]
    assert loaded["model"]._metadata == {"": {"version": 1}}
    for tp in range(2):
        expected = fixture_tree(lambda tensor, tp=tp: tensor.chunk(2)[tp])
        assert repr(await fetch_shard(loaded, dp=1, tp=tp)) == repr(expected)

    shutil.copytree(FIXTURE, path)
    *most, last = files_in(path)[1].read_bytes()
    files_in(path)[1].write_bytes(bytes([*most, last ^ 1]))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        await load(path, mesh)


def second_fixture_tree(mesh):
    """What tests/fixtures/checkpoint_v2 holds."""
    return fixture_tree(lambda tensor: distribute(tensor, mesh, {"tp": 0})) | {
        "tiled": amonarch.shard(torch.arange(4160.0).view(65, 64), mesh, dp=0),
        "grid": amonarch.shard(torch.arange(15).view(5, 3), mesh, dp=1, tp=0),
        "equal": distribute(torch.arange(3.0), mesh),
    }


async def test_version_2_loads_and_is_what_is_written(mesh, path):
    fixture, tree = FIXTURE.with_name("checkpoint_v2"), second_fixture_tree(mesh)
    assert repr(await fetch_all(await load(fixture, mesh))) == repr(await fetch_all(tree))
    await save(tree, path, replicated="dp")

    def contents(root):
        edit_manifest(root, lambda document: document.pop("sha256"))  # it covers the folder's name
        name = folders_in(root)[0].name.encode()
        files = [root / "manifest.json", *files_in(root)]
        return {file.name: file.read_bytes().replace(name, b"") for file in files}

    assert contents(path) == contents(shutil.copytree(fixture, path.with_name("fixture")))


@pytest.mark.gpu
async def test_devices_survive(path):
    async with amonarch.local_mesh(gpu=1, device="cuda") as gpus:
        x, values = ranked(gpus)
        await save([x, x.cpu()], path)
        loaded = await load(path, gpus)
        assert [tensor.device.type for tensor in loaded] == ["cuda", "cpu"]
        await load(path, into=[x.zero_(), loaded[1]])
        assert_same(await fetch_shard([x, *loaded]), values * 3)
