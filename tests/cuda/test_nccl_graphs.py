"""`backend="cudagraphs"`: a whole step is one graph."""

import gc
import itertools
from functools import partial
from unittest import mock

import pytest
import rig
import torch
from support import assert_same, call_on_all, eventually, fail_on
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import distribute, inspect, ready
from amonarch.demo.gpt import GPT, Config, next_token_loss
from amonarch.demo.training import take_step
from amonarch.worker.devices import Cuda
from amonarch.worker.nccl import collectives, verdicts
from amonarch.worker.replay.captured import CapturedGraph

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused adamw": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
}


def graphed(function):
    return amonarch.compile(function, backend="cudagraphs")


def reserved():
    return torch.cuda.memory_reserved()


def reserved_when_idle(mesh):
    gc.collect()
    return call_on_all(mesh, lambda: (gc.collect(), torch.cuda.empty_cache(), reserved()))[0][2]


def train(mesh, backend, optimizer):
    """What one step launches, and the memory that the first rank has reserved for it."""
    before = reserved_when_idle(mesh)
    model = distribute(GPT(Config(512, 256, 128, 2, 4, 0.1)), mesh)
    optimizer = OPTIMIZERS[optimizer](model.parameters())

    @amonarch.compile(warmup=1, backend=backend)
    def step(batch):
        optimizer.zero_grad()
        loss = next_token_loss(model(batch[:, :-1]), batch)
        loss.backward()
        amonarch.reduce_([p.grad for p in model.parameters()], "gpu", "avg")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach().reduce("gpu", "avg")

    batches = distribute(torch.zeros(7, 8, 257, dtype=torch.int64), mesh)
    for batch in batches:
        optimizer.param_groups[0]["lr"] *= 0.9
        counts = rig.counts(mesh)[0]
        ready(step(batch)).result()
    return rig.counts(mesh)[0] - counts, call_on_all(mesh, reserved)[0] - before


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_training_step_takes_few_launches_and_no_more_memory(two, optimizer):
    plain, plain_memory = train(two, None, optimizer)
    counts, memory = train(two, "cudagraphs", optimizer)
    assert (counts.graph_launches, counts.collectives, counts.captures) == (1, 0, 0)
    assert counts.launches <= 10 < plain.launches and memory <= 1.2 * plain_memory


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_with_dropout_is_captured(one, dtype):
    x = distribute(torch.zeros(2, 2, 64, 64, dtype=dtype), one).requires_grad_()

    @graphed
    def step():
        y = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
        return torch.autograd.grad(y.sum(), x)

    before = rig.counts(one)[0]
    ready([step() for _ in range(5)]).result()
    assert (rig.counts(one)[0] - before).graph_launches >= 2


def test_a_setting_that_a_graph_has_frozen_is_captured_again(one):
    weight = distribute(torch.ones(4), one).requires_grad_()
    optimizer = torch.optim.AdamW([weight], fused=True)

    @amonarch.compile(warmup=1, backend="cudagraphs")
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    def captures_for(decay):
        before, optimizer.param_groups[0]["weight_decay"] = rig.counts(one)[0], decay
        for _ in range(5):
            step()
        ready(weight).result()
        return (rig.counts(one)[0] - before).captures

    assert [captures_for(decay) for decay in (0.1, 0.2, 0.3, 0.3)] == [1, 1, 1, 0]


def test_adam_counts_its_steps_beside_the_graph(one):
    weights = [distribute(torch.ones(size), one).requires_grad_() for size in (2, 3)]
    optimizer = torch.optim.Adam(weights)

    @amonarch.compile(warmup=1, backend="cudagraphs")
    def step():
        optimizer.zero_grad()
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()

    before = rig.counts(one)[0]
    for _ in range(12):
        step()
    steps = [optimizer.state[weight]["step"] for weight in weights]
    assert call_on_all(one, lambda steps: [each.item() for each in steps], steps) == [[12, 12]]
    counts = rig.counts(one)[0] - before
    assert counts.captures == 1 and counts.graph_launches >= 8


def test_a_tensor_on_the_host_is_not_frozen_into_a_graph(one, capfd):
    step, x = graphed(lambda x, y: x.clone().copy_(y)), distribute(torch.zeros(()), one)
    for value in range(6):
        assert inspect(step(x, distribute(torch.tensor(float(value)), one).cpu())) == value
    call_on_all(one, lambda: None)  # which brings its output
    assert "mixes the host's tensors" in capfd.readouterr().err


def test_arguments_and_results_may_move_be_written_and_alias(two):
    state = distribute(torch.zeros(4), two)

    @graphed
    def step(x, out):
        total = x.reduce("gpu")
        out.copy_(state)
        state.copy_(total)
        constant = torch.tensor([7.0, 8.0], device=x.device)
        return total, total[1:], x[2:], constant

    xs = [distribute(torch.arange(4.0) + i, two) for i in range(8)]
    outs = [distribute(torch.zeros(4), two) for _ in xs]
    before = rig.counts(two)[0]
    with two.activate():
        results = [step(x, out) for x, out in zip(xs, outs, strict=True)]
    for i, (total, tail, view, constant) in enumerate(results):
        x = torch.arange(4.0) + i
        assert_same(inspect([total, tail, view]), [2 * x, 2 * x[1:], x[2:]])
        assert_same(inspect(outs[i]), 2 * (x - 1) if i else torch.zeros(4))
        assert inspect(constant).tolist() == [7, 8]
    total.copy_(state.copy_(xs[0]))
    xs[-1].copy_(xs[0])
    assert inspect(tail).tolist() == [1, 2, 3] and inspect(view).tolist() == [2, 3]
    counts = rig.counts(two)[0] - before
    assert counts.captures == 1 and counts.graph_launches >= 5


def test_each_replay_draws_anew_and_a_recomputed_mask_is_the_same(two):
    def seeds():
        from amonarch.worker.replay.draws import SharedDraws

        (draws,) = (each for each in gc.get_objects() if type(each) is SharedDraws)
        return [generator.initial_seed() for generator in draws.generators.values()]

    gc.collect()
    call_on_all(two, gc.collect)
    weight, drop = distribute(torch.ones(8), two).requires_grad_(), torch.nn.functional.dropout

    @graphed
    def step():
        hidden = checkpoint(lambda t: drop(t).sin(), drop(drop(weight)), use_reentrant=False)
        return torch.autograd.grad(hidden.sum(), weight)

    before, seen = rig.counts(two)[0], []
    for _ in range(6):
        ready(step()).result()
        seen.append(call_on_all(two, seeds)[0])
    assert (rig.counts(two)[0] - before).graph_launches >= 3
    assert all(a == b != c == d for a, b, c, d in seen)
    assert len({seed for seeds in seen for seed in seeds}) == 12


@pytest.mark.parametrize(
    "body, why",
    [
        (lambda x: x.clone().cpu(), "works on the host"),
        (lambda x: (torch.histc(x, 4), x.clone())[1], "Error"),
        (amonarch.remote(torch.clone, propagate=torch.clone), "of the Call"),
    ],
)
def test_what_cannot_be_captured_says_so_and_runs_as_usual(one, capfd, body, why):
    step, x = graphed(lambda x: body(x)), distribute(torch.arange(4.0), one)
    for _ in range(5):
        assert inspect(step(x)).tolist() == [0, 1, 2, 3]
    call_on_all(one, lambda: None)  # which brings its output
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "without a CUDA" in line]
    assert why in line
    before, next_step = rig.counts(one)[0], graphed(lambda x: torch.nn.functional.dropout(x))
    for _ in range(5):
        ready([next_step(x), torch.nn.functional.dropout(x)]).result()
    assert (rig.counts(one)[0] - before).graph_launches >= 2


def test_streams_are_branches_of_one_graph(two):
    side, state = amonarch.Stream("side"), distribute(torch.zeros(4), two)

    @graphed
    def step(x):
        kept = state.clone()
        lent, borrow = side.borrow(x.clone())
        with borrow, side.activate():
            total = lent.reduce("gpu")
        back, borrow = amonarch.Stream("main").borrow(total)
        with borrow:
            state.copy_(back)
        return kept, total

    xs = [distribute(torch.arange(4.0) + i, two) for i in range(9)]
    results = ready([step(x) for x in xs[:5]]).result()
    before = rig.counts(two)[0]
    with rig.lag(two, 0.01):
        results += ready([step(x) for x in xs[5:]]).result()
    counts = rig.counts(two)[0] - before
    assert (counts.graph_launches, counts.collectives) == (4, 0)
    for i, (kept, total) in enumerate(results[1:], 1):
        x = torch.arange(4.0) + i
        assert_same(inspect([kept, total]), [2 * (x - 1), 2 * x])
    failed = step(fail_on(1, xs[0]))
    for tensor in (*failed, state):
        with pytest.raises(ValueError, match="planned"):
            inspect(tensor.slice_mesh(gpu=0))


def test_a_step_on_global_tensors_is_one_graph_with_its_buckets(two):
    def train(backend):
        before = reserved_when_idle(two)
        model = distribute(GPT(Config(512, 64, 256, 4, 4, 0.1)), two)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        step = amonarch.compile(partial(take_step, model, optimizer), warmup=1, backend=backend)
        for _ in range(6):
            batch = amonarch.shard(torch.zeros(16, 65, dtype=torch.int64), two, gpu=0)
            counts, seen = rig.counts(ready(batch).result().mesh)[0], len(rig.collectives(two)[0])
            ready(step(batch)).result()
        streams = {call.stream for call in rig.collectives(two)[0][seen:]}
        return rig.counts(two)[0] - counts, streams, call_on_all(two, reserved)[0] - before

    _, streams, plain_memory = train(None)
    counts, _, memory = train("cudagraphs")
    assert len(streams) == 2 and (counts.graph_launches, counts.collectives) == (1, 0)
    assert counts.launches <= 10 and memory <= 1.2 * plain_memory


def test_a_sharded_models_step_is_one_graph(eight):
    mesh = eight.slice(gpu=slice(4)).split(gpu=("dp", "tp"), dp=2)
    blocks = (nn.Sequential(nn.Linear(9, 14), nn.Dropout(), nn.Linear(14, 9)) for _ in range(3))
    plan = {"*.0": "colwise", "*.2": "rowwise"}
    model = amonarch.parallelize(nn.Sequential(*blocks), mesh, fsdp="dp", tp="tp", plan=plan)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @amonarch.compile(warmup=1, backend="cudagraphs")
    def step(batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(7):
        batch = ready(amonarch.shard(torch.ones(5, 9), mesh, dp=0)).result()
        before = rig.counts(mesh)[0]
        ready(step(batch)).result()
    counts = rig.counts(mesh)[0] - before
    assert (counts.graph_launches, counts.collectives) == (1, 0) and counts.launches <= 10


def test_a_fetch_may_let_go_of_its_memory_during_a_capture(one):
    def delay_the_release():
        download, enqueue, held = Cuda.download, CapturedGraph._enqueue, []

        def keeping(*args):
            held.append(download(*args))
            return held[-1]

        mock.patch.object(Cuda, "download", keeping).start()
        mock.patch.object(CapturedGraph, "_enqueue", lambda *a: (held.clear(), enqueue(*a))).start()

    step, x = graphed(lambda x: x.clone()), distribute(torch.arange(4.0), one)
    before = rig.counts(one)[0]
    call_on_all(one, delay_the_release)
    try:
        assert [inspect(step(x)).tolist() for _ in range(6)] == [[0, 1, 2, 3]] * 6
    finally:
        call_on_all(one, lambda: mock.patch.stopall())
    assert (rig.counts(one)[0] - before).graph_launches >= 3


def fall_back(trouble):
    """This rank cannot launch its graph, and then meets `trouble` after its first collective."""

    def after(calls, function):
        def failing(*args):
            if next(count) == calls:
                raise torch.OutOfMemoryError("planned")
            return function(*args)

        count = itertools.count()
        return failing

    mock.patch.object(CapturedGraph, "run", lambda *_: None).start()
    if trouble == "op":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-6)
    elif trouble == "collective":
        mock.patch.object(collectives, "enqueue", after(1, collectives.enqueue)).start()
    else:
        mock.patch.object(verdicts, "_MOST_OPEN", 1).start()


@pytest.mark.parametrize("trouble", ["op", "collective", "backlog"])
def test_a_rank_without_its_graph_does_not_wait_for_the_end_of_its_peers(two, trouble):
    step = graphed(lambda x: x.reduce("gpu").repeat(1 << 22)[:4].reduce("gpu").reduce("gpu"))
    x, odd = distribute(torch.ones(4), two), two.slice(gpu=1)
    ready([step(x) for _ in range(5)]).result()
    call_on_all(odd, fall_back, trouble)
    error = ready(step(x).slice_mesh(gpu=0)).exception(30)
    call_on_all(
        odd, lambda: (mock.patch.stopall(), torch.cuda.set_per_process_memory_fraction(1.0))
    )
    assert error is None if trouble == "backlog" else isinstance(error, torch.OutOfMemoryError)
    ready(step(x)).result(30)


def test_a_collective_can_be_aborted_while_a_capture_waits_for_it(two):
    x, pids = distribute(torch.ones(4), two), rig.pids(two)
    captured, fresh = graphed(lambda x: x.reduce("gpu")), graphed(lambda x: x.clone())
    ready([*(captured(x) for _ in range(5)), fresh(x), fresh(x)]).result()
    ready(x.repeat(1 << 22)).result()  # which leaves the capture memory to free
    with rig.hold_collectives(pids):
        stuck, later = ready(x.reduce("gpu")), fresh(x)
        eventually(lambda: all(rank.running for rank in two.status().result()))
        with rig.nccl_error(pids[:1]):
            assert isinstance(stuck.exception(20), torch.distributed.DistNetworkError)
    assert inspect(later).tolist() == [1] * 4
