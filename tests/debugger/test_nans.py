"""`detect_nan`, and torch's anomaly mode."""

import asyncio
import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import per_rank
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import fetch, fetch_all, shard

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")


@contextlib.contextmanager
def report(rank, *parts):
    with pytest.raises(FloatingPointError) as caught:
        yield
    assert caught.value.rank == rank
    for part in parts:
        assert part in str(caught.value)


def on_ranks(pair, first, second):
    return per_rank(pair, torch.tensor([first, second]))


async def test_the_first_op_is_named_with_its_rank_and_line(pair):
    x = on_ranks(pair, [1.0, 4.0], [1.0, -4.0])
    for _ in range(4):  # so that the ops have shortcuts and generated code
        await (x.sqrt() + 1)
    with pair.detect_nan():
        root = x.sqrt()
        total = (root + 1).reduce("dp")
    with report(2, "aten.sqrt.default made a NaN", "from -4 to 1", "root = x.sqrt()"):
        await total
    assert (await fetch_all(x.sqrt()))[1][1].isnan()


async def test_a_write_in_place_is_judged_by_what_was_there_before(pair):
    x, old = on_ranks(pair, [-1.0], [1.0]), on_ranks(pair, [math.nan], [1.0])
    with pair.detect_nan():
        await old.log_()
        with report(0, "aten.log_.default"):
            await x.log_()


async def test_what_was_given_or_never_written_is_not_blamed(pair):
    x = on_ranks(pair, [1.0, math.nan], [1.0, 2.0])
    with pair.activate():
        await [torch.full((64,), math.nan) for _ in range(20)][-1]  # to leave NaNs in freed memory
        with pair.detect_nan(inf=True):
            masked = torch.ones(2).masked_fill(torch.tensor([True, False]), -math.inf).softmax(0)
            others = (x * 2).reduce("dp"), torch.full((2,), math.nan), torch.empty(64).zero_()
    await fetch_all((masked, others))


async def test_infinities_count_only_when_asked_for(pair):
    x = on_ranks(pair, [1.0], [0.0])
    with pair.detect_nan():
        inverse = await (1 / x)
        with report(2, "aten.mul.Tensor made a NaN", "from inf to inf"):
            await (inverse * x)
    with pair.detect_nan(inf=True), report(2, "aten.log.default made an infinity"):
        await x.log()


async def test_a_block_is_for_its_own_task_and_ranks(mesh):
    x, entered = mesh.rank("dp") - 1.0, asyncio.Event()

    async def other():
        await entered.wait()
        return await x.sqrt()

    task = asyncio.create_task(other())
    with mesh(dp=1).detect_nan():
        await x.sqrt()
    with mesh.detect_nan():
        entered.set()
        await task


def loss_with_a_bad_gradient(x):
    root = x.sqrt()
    return (root * 0).sum()


BAD_GRADIENT = "made a NaN", "SqrtBackward0", "root = x.sqrt()"


async def test_an_op_of_backward_has_the_line_of_its_forward(pair):
    x = on_ranks(pair, [1.0, 4.0], [0.0, 4.0]).requires_grad_()
    with pair.detect_nan():
        await loss_with_a_bad_gradient(x)
        loss_with_a_bad_gradient(x).backward()
    with report(2, *BAD_GRADIENT):
        await x.grad
    x.grad, loss = None, loss_with_a_bad_gradient(x)
    with pair.detect_nan():
        loss.backward()
    with report(2, "SqrtBackward0", "run that inside the block too"):
        await x.grad


@pytest.mark.parametrize("how", ["eager", "compiled", "remote"])
async def test_a_formula_may_mask_a_nan_that_it_makes(pair, how):
    x = on_ranks(pair, [0.0, 0.0], [1.0, 2.0])

    def gradient(x):
        x = x.detach().requires_grad_()
        (x.norm() + x.std() + x.norm(3)).backward()
        return x.grad

    wrap = {"eager": lambda f: f, "compiled": amonarch.compile, "remote": amonarch.remote}[how]
    run = wrap(gradient) if how != "remote" else wrap(gradient, propagate=torch.clone)
    with pair.detect_nan():
        assert (await fetch_all(run(x)))[0].tolist() == gradient(torch.zeros(2)).tolist()


async def test_a_replay_is_watched_only_inside_the_block(pair):
    weight = on_ranks(pair, [1.0], [1.0]).requires_grad_()

    @amonarch.compile
    def step(x):
        weight.grad = None
        logs = (x + 1).log()
        loss_with_a_bad_gradient(weight * x).backward()
        return logs + weight.grad

    good, bad_forward, bad_backward = (on_ranks(pair, [1.0], [v]) for v in (1.0, -2.0, 0.0))
    for _ in range(4):
        await step(good)
    with pair.detect_nan():
        for _ in range(6):
            await step(good)
        with report(2, *BAD_GRADIENT, "replayed it at"):
            await step(bad_backward)
        with report(2, "aten.log.default", "logs = (x + 1).log()", "replayed it at"):
            await step(bad_forward)
    assert (await fetch_all(step(bad_backward)))[1].isnan().all()


@pytest.mark.parametrize("rows", [1, 3, 4])
async def test_global_tensors_are_judged_without_their_padding(mesh, rows):
    torch.manual_seed(0)
    x, labels, layer = torch.rand(rows, 3) + 1, torch.zeros(rows).long(), torch.nn.Linear(3, 5)
    parts, layer = shard((x, labels), mesh, dp=0), amonarch.distribute(layer, mesh)
    cut = shard(x, mesh, dp=0, tp=1)
    with mesh.detect_nan(inf=True):
        F.cross_entropy(layer(parts[0]), parts[1]).backward()
        await fetch((layer.weight.grad, (cut / cut).log().mean(), F.layer_norm(cut, [3]).var()))
        x[-1, -1] = -1
        with report(1 if rows == 1 else 3, "aten.sqrt.default", "cut.sqrt()"):
            cut = shard(x, mesh, dp=0, tp=1)
            await fetch(cut.sqrt().sum())


@pytest.mark.parametrize("op", ["_foreach_sqrt", "_foreach_sqrt_"])
@pytest.mark.parametrize("remotely", [False, True])
async def test_a_nan_in_one_item_of_a_list_hides_none_in_another(pair, op, remotely):
    def roots(items):
        items = [item.clone() for item in items]
        return (getattr(torch, op)(items) or items)[1]

    call = amonarch.remote(roots, propagate=lambda items: items[1].clone()) if remotely else roots
    old, good, bad = (on_ranks(pair, [1.0], [x]) for x in (math.nan, 4.0, -4.0))
    with pair.detect_nan():
        await call([old, good])
        with report(2, op, "made a NaN", "-4"):
            await call([old, bad])


async def test_a_nan_in_one_tensor_of_a_sum_hides_none_in_another(pair):
    old, good = on_ranks(pair, [math.nan], [1.0]), on_ranks(pair, [1.0], [math.inf])
    bad = on_ranks(pair, [-math.inf], [math.inf])
    with pair.detect_nan():
        await fetch_all(amonarch.reduce([old, good], "dp"))
        with pytest.raises(FloatingPointError, match=r"(?s)sum over dp made a NaN.*-inf to inf"):
            await fetch_all(amonarch.reduce([old, bad], "dp"))


async def test_a_sum_over_ranks_is_blamed_only_for_what_it_makes(pair):
    def total(*values):
        return fetch(shard(torch.tensor(values), pair, dp=0).sum() * 1)

    with pair.detect_nan():
        assert (await total(1, math.nan)).isnan() and (await total(1, math.inf)).isinf()
        with pytest.raises(FloatingPointError, match=r"(?s)sum over dp made a NaN.*-inf to inf"):
            await total(math.inf, -math.inf)
    with pair.detect_nan(inf=True):
        assert (await total(1, math.inf)).isinf()
        with pytest.raises(FloatingPointError, match="made an infinity"):
            await total(3e38, 3e38)


def test_a_watched_sum_can_be_simulated():
    simulator = amonarch.Simulator(dp=2)
    with simulator.mesh.detect_nan():
        shard(torch.ones(4), simulator.mesh, dp=0).sum().sqrt()
    assert simulator.report().time > 0


async def test_in_a_remote_function_the_op_raises_in_its_frame(pair):
    @amonarch.remote(propagate=lambda x, *_: x.clone())
    def normalize(x, backward=False):
        if backward:
            loss_with_a_bad_gradient(x.clone().requires_grad_()).backward()
        scaled = x / x.sum()
        return scaled

    x = on_ranks(pair, [1.0, 4.0], [0.0, 0.0])
    with pair.detect_nan():
        with pytest.raises(FloatingPointError, match=r"(?s)aten.div.*scaled = x /") as caught:
            await normalize(x)
        with report(2, *BAD_GRADIENT):
            await normalize(x, True)
        await amonarch.show(x)
    session = await caught.value.post_mortem()
    assert session.function == "normalize"
    assert await session.command("p x.tolist()") == "[0.0, 0.0]\n"
    await session.resume()
    await normalize(x)


@pytest.mark.parametrize("from_the_start", [True, False])
async def test_anomaly_mode_raises_the_report_from_backward(pair, from_the_start):
    x = on_ranks(pair, [1.0, 4.0], [0.0, 4.0]).requires_grad_()
    if from_the_start:
        with torch.autograd.detect_anomaly(), report(2, *BAD_GRADIENT):
            loss_with_a_bad_gradient(x).backward()
        return
    torch._C.set_anomaly_enabled(True, True)  # as if before there was a mesh
    try:
        with report(2, *BAD_GRADIENT):
            loss_with_a_bad_gradient(x).backward()
        assert torch.is_anomaly_check_nan_enabled()
    finally:
        torch.set_anomaly_enabled(False)


async def test_anomaly_mode_fails_only_where_torch_does_and_names_the_cause(pair):
    x, given = on_ranks(pair, [1.0], [-1.0]), on_ranks(pair, [math.nan], [1.0])
    weight = on_ranks(pair, [1.0], [1.0]).requires_grad_()
    with torch.autograd.detect_anomaly():
        (x.log().nan_to_num() * weight).sum().backward()
        await weight.grad
        logs = x.log()
        with report(2, "aten.log.default made a NaN", "logs = x.log()"):
            torch.autograd.grad((logs * weight).sum(), weight)
        with report(0, "MulBackward0 returned a NaN", "given * weight"):
            torch.autograd.grad((given * weight).sum(), weight)


class Rooted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        root = (self.weight * x).sqrt()
        return root * 0


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "fsdp"])
async def test_a_modules_backward_is_watched_however_it_runs(pair, how):
    model = amonarch.parallelize(Rooted(), pair, fsdp="dp" if how == "fsdp" else None)
    run = amonarch.compile(model) if how == "compiled" else model
    if how == "checkpointed":
        run = functools.partial(checkpoint, model, use_reentrant=False)
    good, bad = (shard(torch.tensor([[1.0, 1.0], [1.0, v]]), pair, dp=0) for v in (1.0, 0.0))
    with pair.detect_nan():
        for _ in range(4):
            run(good).sum().backward()
            await fetch(model.weight.grad)
        run(bad).sum().backward()
    with report(2, "made a NaN", "SqrtBackward0", "root = (self.weight * x).sqrt()"):
        await fetch(model.weight.grad)


async def test_borrowed_tensors_and_held_back_blocks_are_watched(pair):
    x, side = on_ranks(pair, [1.0], [-1.0]), amonarch.Stream("side")
    lent, borrow = side.borrow(x)
    with borrow, side.activate(), pair.detect_nan(), torch.inference_mode():
        with amonarch.coalescing():
            logs = lent.log()
        with report(2, "logs = lent.log()"):
            await logs
    await x
