"""Where `parallelize` gets a model's values, `copy_weights`, and exporting a plain module."""

import copy
import json
import os
import resource
import signal

import numpy
import psutil
import pytest
import safetensors.torch
import torch
from support import Gate, assert_same, fail_on
from torch import nn

import amonarch
from amonarch import CheckpointError, UsageError, copy_weights, fetch, parallelize, save_pretrained
from amonarch.checkpoint.tensor_files import cut
from amonarch.models.deferred import Deferred
from amonarch.models.recipes import InFile
from amonarch.models.weights import read_weights


class Net(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.embed = nn.Embedding(11, width, padding_idx=7)
        self.mix = nn.Linear(width, width).requires_grad_(False)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("steps", torch.empty(width), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.scale)
        self.steps = torch.arange(float(len(self.steps)), device=self.steps.device)

    def forward(self, tokens):
        return self.head(self.norm(self.mix(self.embed(tokens)) + self.steps)) * self.scale


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


def untied_state(model):
    return {k: v.contiguous() for k, v in model.state_dict().items() if k != "head.weight"}


async def everything(model):
    return await fetch({**model.state_dict(), **dict(model.named_buffers())})


async def test_a_local_model_keeps_its_names_ties_hooks_and_values(mesh):
    local, seen = Net(), []
    model = copy.deepcopy(local)
    model.embed.weight.register_hook(lambda grad: seen.append(grad.shape))
    model.embed.weight.note = "mine"
    early = torch.optim.SGD(model.parameters())
    assert parallelize(model, mesh, fsdp=("dp", "tp")) is model
    assert model.head.weight is model.embed.weight and model.head.weight.note == "mine"
    assert model.head.weight.sharding == {"dp": 0, "tp": 0} and model.steps.sharding == {}
    assert [(name, p.requires_grad) for name, p in model.named_parameters()] == [
        (name, p.requires_grad) for name, p in local.named_parameters()
    ]
    assert_same(await everything(model), await everything(local))
    tokens = torch.arange(9)
    local(tokens).square().sum().backward()
    model(amonarch.shard(tokens, mesh, dp=0)).square().sum().backward()
    torch.testing.assert_close(await fetch(model.head.weight.grad), local.head.weight.grad)
    assert seen == [(11, 5)]
    with pytest.raises(amonarch.LocalTensor, match="make the optimizer after"):
        early.step()

    weight = model.head.weight
    assert parallelize(model, mesh, fsdp="tp").head.weight is weight
    assert weight.sharding == {"tp": 0}
    assert_same(await fetch(weight), local.head.weight.detach())


async def test_weights_come_from_a_file_or_a_folder_with_an_index(mesh, tmp_path):
    state = untied_state(local := Net())
    safetensors.torch.save_file(state, tmp_path / "whole.safetensors")
    files = {key: f"part{at % 2}.safetensors" for at, key in enumerate(state)}
    for name in set(files.values()):
        some = {k: v.double() for k, v in state.items() if files[k] == name}
        safetensors.torch.save_file(some, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for model, path in ((on_meta(), tmp_path / "whole.safetensors"), (Net(), tmp_path)):
        parallelize(model, mesh, fsdp="dp", weights=path)
        assert model.head.weight is model.embed.weight
        assert_same(await everything(model), await everything(local))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("mix.bias"), "missing: mix.bias"),
        (lambda state: state.update(other=torch.ones(1)), "extra: other"),
        (lambda state: state.update(scale=torch.ones(2)), r"scale is \(2,\) where .* \(\)"),
        (lambda state: state.update({"head.weight": torch.ones(11, 5)}), "ties head.weight"),
        (None, "model.safetensors is truncated"),
    ],
)
def test_bad_weights_are_named_before_the_model_is_changed(mesh, tmp_path, edit, message):
    state, model, file = untied_state(Net()), on_meta(), tmp_path / "model.safetensors"
    edit and edit(state)
    safetensors.torch.save_file(state, file)
    edit or os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(CheckpointError, match=message):
        parallelize(model, mesh, fsdp="dp", weights=tmp_path)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


class Initialised(Net):
    def __init__(self):
        super().__init__(width=300)
        self.attention = nn.MultiheadAttention(6, 2)
        self.halves = nn.Parameter(torch.empty(7, 3))

    def init_weights(self):
        nn.init.trunc_normal_(self.mix.weight, std=1.0)
        nn.init.orthogonal_(self.attention.out_proj.weight)
        self.halves[:3].fill_(2)
        self.halves.data[3:].uniform_(5, 6)


async def test_a_meta_model_is_initialised_by_its_own_code_alike_on_any_mesh(mesh, one):
    states = []
    for other, fsdp in [(one, None), (mesh, ("dp", "tp")), (mesh.flatten("x")(x=slice(3)), "x")]:
        torch.manual_seed(1)
        states.append(await everything(parallelize(on_meta(Initialised), other, fsdp=fsdp)))
    assert_same(states[1:], states[:1] * 2)
    state = states[0]
    assert state["mix.weight"].abs().max() <= 2 and abs(state["mix.weight"].std() - 0.88) < 0.01
    assert len(state["mix.weight"].unique(dim=0)) == 300
    assert not state["head.weight"][7].any() and abs(state["head.weight"].std() - 0.95) < 0.05
    square = state["attention.out_proj.weight"]
    torch.testing.assert_close(square @ square.t(), torch.eye(6))
    assert (state["halves"][:3] == 2).all() and (state["halves"][3:].floor() == 5).all()
    assert_same([state["steps"], state["norm.running_var"]], [torch.arange(300.0), torch.ones(300)])


def test_what_would_stay_uninitialised_is_named(mesh):
    class Forgetful(Initialised):
        def init_weights(self):
            self.halves[:4].fill_(2)
            self.halves[1:5].normal_()
            self.halves.mul_(2)

    model = on_meta(Forgetful)
    model.norm.register_buffer("mask", torch.ones(2, device="meta"))
    with pytest.raises(UsageError, match=r"uninitialised: halves, norm\.mask\."):
        parallelize(model, mesh, fsdp="dp")
    assert all(tensor.is_meta for tensor in model.state_dict().values())


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.square, self.out = nn.LSTMCell(3, 3), nn.Linear(5, 5), nn.Linear(3, 3)
        self.cell.bias_ih.data.zero_()
        self.cell.bias_ih.data[3:6] = 1
        nn.init.orthogonal_(self.square.weight, gain=2)
        nn.init.constant_(self.square.bias, 7)
        self.init_weights()
        self.out.bias.data.mul_(2)
        self.twin = copy.deepcopy(self.square).double()
        self.thin = nn.Linear(3, 4)
        nn.init.sparse_(self.thin.weight, sparsity=0.5)
        self.conv = nn.Conv2d(2, 2, 2)
        nn.init.constant_(self.conv.weight, 3)
        self.conv.to(memory_format=torch.channels_last)

    def init_weights(self):
        nn.init.ones_(self.square.bias)
        nn.init.ones_(self.out.bias)


@pytest.mark.parametrize("copied", [False, True])
async def test_what_a_constructor_wrote_over_the_defaults_is_repeated(pair, copied):
    local, model = Overwriting().double(), on_meta(Overwriting).double()
    got = await fetch(parallelize(copy.deepcopy(model) if copied else model, pair, fsdp="dp"))
    for name in ("cell.bias_ih", "square.bias", "out.bias", "conv.weight"):
        assert torch.equal(got.get_parameter(name), local.get_parameter(name))
    for weight in (got.square.weight, got.twin.weight):
        torch.testing.assert_close(weight @ weight.t(), 4 * torch.eye(5).double())
    assert got.thin.weight.count_nonzero(0).tolist() == [2, 2, 2]


def test_a_meta_block_leaves_torchs_own_ways_to_fill_a_model_open():
    model = on_meta(lambda: nn.Linear(2, 2))
    assert not vars(model.weight)
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(2, 2)))
    assert model.weight.sum() == 4


def test_a_write_that_cannot_be_repeated_is_refused(pair):
    with torch.device("meta"):
        computed = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        computed[0].weight.data.copy_(torch.eye(2))
        computed[1].bias.data = torch.zeros(2)
        computed[1].weight = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(UsageError, match=r"uninitialised: 0\.weight, 1\.weight, 1\.bias\."):
        parallelize(computed, pair, fsdp="dp")
    nn.init.zeros_((unseen := on_meta()).mix.weight)
    with pytest.raises(UsageError, match=r"written to mix\.weight is lost"):
        parallelize(unseen, pair, fsdp="dp")


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.zero_(),
        lambda weight: weight.data[1:].fill_(2),
        lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
        nn.init.zeros_,
    ],
)
def test_no_write_outside_the_block_goes_unnoticed(pair, write, copied):
    model = on_meta(Overwriting).double()
    write(model.twin.weight)
    with pytest.raises(UsageError, match=r"written to twin\.weight is lost"):
        parallelize(copy.deepcopy(model) if copied else model, pair, fsdp="dp")


def with_statistics():
    model = Overwriting()
    model.norm = nn.BatchNorm1d(2)
    model.norm.running_var.data.fill_(3)
    return model


@pytest.mark.parametrize("change", [lambda m: m, copy.deepcopy, nn.Module.double])
async def test_buffers_keep_their_writes_or_are_refused(pair, change):
    got = await fetch(parallelize(change(on_meta(with_statistics)), pair))
    assert_same(got.norm.state_dict(), change(with_statistics()).norm.state_dict())
    for name, write in [
        ("running_mean", lambda m: m.norm.running_mean.data.fill_(2)),
        ("running_mean", lambda m: m.norm.running_mean[1:].data.fill_(2)),
        ("running_var", lambda m: setattr(m.norm, "running_var", m.norm.running_var * 2)),
        ("out.bias", lambda m: m.out.bias.data.fill_(2)),
    ]:
        write(model := on_meta(with_statistics))
        with pytest.raises(UsageError, match=name):
            parallelize(change(model), pair)


def test_a_write_outside_the_block_is_not_taken_for_init_weights(pair):
    class Scaled(nn.Linear):
        def init_weights(self):
            self.weight.data.mul_(0.5)

    for model in (on_meta(lambda: Scaled(2, 2)), Scaled(2, 2, device="meta")):
        nn.init.ones_(model.weight)
        with pytest.raises(UsageError, match="written to weight is lost"):
            parallelize(model, pair)


async def test_data_may_be_read_outside_the_block_and_written_by_a_reset(pair):
    class Filled(nn.Linear):
        def reset_parameters(self):
            self.weight.data.fill_(3)
            self.bias.data[:].fill_(4)

    for model in (on_meta(lambda: Filled(2, 2)), Filled(2, 2, device="meta")):
        model.weight.data = model.weight.data.half()
        got = await fetch(parallelize(model, pair, fsdp="dp"))
        assert (got.weight == 3).all() and (got.bias == 4).all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.transpose(0, 2).contiguous()[1:, ::2],
        lambda x: x.view(2, 3, 8, 10).transpose(1, 2).reshape(6, 80).half(),
        lambda x: torch.cat([torch.stack(x.unbind(1), -1), x.mT], 1),
        lambda x: x.flatten()[7:107].view(4, 25),
        lambda x: nn.functional.pad(x.chunk(3, 2)[1] + 1, (1, 2)),
        lambda x: x[2, 3, 4].expand(4, 4),
    ],
)
def test_any_box_of_a_converted_weight(tmp_path, convert):
    safetensors.torch.save_file({"x": (x := torch.randn(6, 8, 10))}, tmp_path / "x.safetensors")
    recipe, expected = convert(Deferred(read_weights(tmp_path)["x"])).recipe, convert(x)
    for start, stop in ((0, 100), (1, 3), (3, 100)):
        box = tuple(range(length)[start:stop] for length in expected.shape)
        assert_same(recipe.read(box).contiguous(), cut(expected, box).contiguous())


def test_a_part_of_fused_weights_is_read_alone(tmp_path, monkeypatch):
    stored = {str(at): torch.ones(8, 64) for at in range(4)}
    safetensors.torch.save_file(stored, tmp_path / "x.safetensors")
    fused = torch.stack([Deferred(s).t().contiguous() for s in read_weights(tmp_path).values()])
    boxes, read = [], InFile.read
    monkeypatch.setattr(InFile, "read", lambda self, box: boxes.append(box) or read(self, box))
    fused.recipe.read((range(1, 3), range(32), range(4, 8)))
    assert boxes == [(range(4, 8), range(32))] * 2


async def test_weights_are_copied_between_meshes_shardings_and_streams(mesh):
    local, row = Net(), mesh.flatten("x")
    source = parallelize(copy.deepcopy(local), row(x=slice(3)), fsdp="x")
    with amonarch.Stream("side").activate():
        beside = parallelize(Net(), mesh(dp=1), fsdp="tp")
    for target in (beside, parallelize(Net().double(), mesh, fsdp="dp"), parallelize(Net(), mesh)):
        before = target.head.weight.sharding
        await copy_weights(source, target)
        assert target.head.weight.sharding == before
        state = await fetch(target.state_dict())
        torch.testing.assert_close(state, local.state_dict(), rtol=0, atol=0, check_dtype=False)
    copy_weights(other := Net(), source)
    assert_same(await fetch(source.state_dict()), other.state_dict())
    with pytest.raises(CheckpointError, match=r"embed\.weight is \(11, 4\)"):
        copy_weights(Net(4), source)


async def test_exports_have_the_values_at_the_call_and_end_in_order(mesh, pair, tmp_path):
    local, folder = Net(), tmp_path / "out"
    model = parallelize(copy.deepcopy(local), mesh(tp=1), fsdp="dp")
    model.mix.weight.data = amonarch.shard(local.mix.weight, mesh(tp=1), dp=1)
    earlier = parallelize(Net(), pair)
    with Gate(tmp_path) as gate:
        gate.hold(earlier.scale.detach())
        futures = [save_pretrained(earlier, folder), save_pretrained(model, folder)]
        model.mix.weight.zero_()
    for future in futures:
        await future
    assert os.listdir(folder) == ["model.safetensors"]
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(saved, untied_state(local), rtol=0, atol=0)


async def test_a_failed_export_leaves_the_good_one(pair, tmp_path):
    model = parallelize(Net(600), pair, fsdp="dp")
    await save_pretrained(model, tmp_path)
    good = (tmp_path / "model.safetensors").read_bytes()
    model.mix.weight.zero_()

    pid = (await pair.status())[1].pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            await save_pretrained(model, tmp_path)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
    model.norm.running_var = fail_on(2, model.norm.running_var)
    with pytest.raises(ValueError, match="planned failure"):
        await save_pretrained(model, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    model.norm.running_var = amonarch.distribute(torch.rand(1200), pair, {"dp": 0})
    with pytest.raises(amonarch.RanksDisagree, match=r"norm\.running_var"):
        await save_pretrained(model, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert (tmp_path / "model.safetensors").read_bytes() == good


@pytest.mark.slow
async def test_an_export_that_loses_a_worker_leaves_weights_that_mend_the_model(tmp_path):
    local = nn.Linear(5, 3)
    async with amonarch.local_mesh(dp=2, device="cpu") as mesh:
        await save_pretrained(model := parallelize(copy.deepcopy(local), mesh, fsdp="dp"), tmp_path)
        model.weight.detach().zero_()
        os.kill(pid := (await mesh.status())[1].pid, signal.SIGSTOP)
        exporting = save_pretrained(model, tmp_path)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(amonarch.WorkerLost):
            await exporting
        await mesh.restart()
        await save_pretrained(parallelize(model, mesh, fsdp="dp", weights=tmp_path), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same(saved, dict(local.state_dict()))


async def test_ties_through_data_and_tables_from_numpy(pair):
    class Tabled(Net):
        def init_weights(self):
            self.mix.weight.copy_(torch.from_numpy(numpy.eye(5)))
            self.steps = torch.from_numpy(numpy.ones(5))

    for model in (on_meta(Tabled), Net()):
        model.head.weight = nn.Parameter(model.embed.weight.data)
        parallelize(model, pair, fsdp="dp").embed.weight.detach().fill_(3)
        assert (await fetch(model.head.weight) == 3).all()
    state = await everything(parallelize(on_meta(Tabled), pair, fsdp="dp"))
    assert_same([state["mix.weight"], state["steps"]], [torch.eye(5), torch.ones(5).double()])


async def test_any_save_pretrained_is_followed_and_a_load_waits_for_it(pair, tmp_path):
    class Published(nn.Linear):
        def save_pretrained(self, directory):
            safetensors.torch.save_model(self, os.path.join(directory, "mine.safetensors"))

    model = parallelize(Published(3, 5), pair, fsdp="dp")
    save_pretrained(model, tmp_path)
    loaded = parallelize(nn.Linear(3, 5), pair, weights=tmp_path / "mine.safetensors")
    assert_same(await everything(loaded), await everything(model))


async def test_a_parallelized_model_is_fetched_whole_and_keeps_its_values_when_it_grows(pair):
    local, tokens = Net().eval(), torch.arange(9)
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp")
    assert_same((await fetch(model))(tokens), local(tokens))
    model.added = on_meta(lambda: nn.Linear(5, 5))
    state = await fetch(parallelize(model, pair, fsdp="dp").state_dict())
    assert state.pop("added.weight").all() and state.pop("added.bias").all()
    assert_same(state, local.state_dict())


async def test_a_deep_model_is_initialised(pair):
    model = on_meta(lambda: nn.Sequential(*(nn.Linear(2, 2) for _ in range(200))))
    weights = await fetch([layer.weight for layer in parallelize(model, pair, fsdp="dp")])
    assert len(torch.stack(weights).unique(dim=0)) == 200


async def test_each_worker_reads_its_own_part_and_the_controller_none(mesh, tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1024, 1024)}, tmp_path / "x.safetensors")
    processes = [psutil.Process(), *(psutil.Process(rank.pid) for rank in await mesh.status())]
    for _ in range(2):  # the first time imports modules
        model = on_meta(lambda: nn.Linear(1024, 1024, bias=False))
        before = torch.tensor([process.io_counters().read_chars for process in processes])
        await parallelize(model, mesh, fsdp=("dp", "tp"), weights=tmp_path).weight
    read = torch.tensor([process.io_counters().read_chars for process in processes]) - before
    assert (read / (1 << 20)).round().tolist() == [0, 1, 1, 1, 1]
