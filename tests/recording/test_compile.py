import dataclasses
import gc
import math
import os
import warnings

import pytest
import torch
from support import assert_same, counted, fail_on, on_device_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import Stream, compile, distribute, fetch_all, inspect, remote
from amonarch.recording.compiled import RECORDINGS

side = Stream("side")
CALLS = range(5)  # enough to record, to verify, and to reach the generated code


def arange(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"verify": True}, 2), ({"warmup": 2}, 3)]
)
def test_the_body_runs_only_to_record(pair, options, expected):
    weight = distribute(arange(3), pair)
    step, runs = counted(lambda x, scale: {"y": (x * weight).sum() * scale, "n": 3}, **options)
    for i in range(6):
        assert inspect(step(distribute(arange(3) + i, pair), scale=2)) == {"y": 10 + 6 * i, "n": 3}
    assert len(runs) == expected


def test_a_replay_is_one_small_message(one, monkeypatch):
    def chain(a):
        for _ in range(10_000):
            a = a + 1
        return a

    step = compile(chain, verify=False)
    a = amonarch.ready(step(step(step(distribute(torch.zeros(2), one))))).result()
    network, sent = one._world.controller.network, []
    send = network.send
    monkeypatch.setattr(network, "send", lambda ranks, m: (sent.append(m), send(ranks, m)))
    assert inspect(step(a)).tolist() == [40_000] * 2
    assert len(repr(sent)) < 1000


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_what_makes_a_new_recording(mesh, pair):
    captured, dropout = distribute(arange(2, 2), pair), nn.Dropout()
    step, runs = counted(
        lambda a, b, option=1: dropout(a + b * 1) if a.mesh != pair else a + captured
    )

    def fresh(mesh=pair, dtype=torch.float32):
        return distribute(arange(2, 2).to(dtype), mesh)

    def within(context):
        with context:
            step(fresh(), fresh())

    def on_side():
        with side.activate():
            step(fresh(mesh), fresh(mesh))

    def flipped():
        dropout.eval()
        step(fresh(mesh), fresh(mesh))
        dropout.train()

    same = fresh()
    variants = [
        lambda: step(fresh(), fresh()),
        *(lambda o=o: step(fresh(), fresh(), o) for o in (2, 2.0, True, math.nan, [1], {1}, "2")),
        lambda: step(fresh(), fresh(), Batch(fresh(), 1)),
        lambda: step(fresh(), fresh(), Batch(fresh(), 2)),
        lambda: step(fresh()[:1], fresh()),
        lambda: step(fresh().t(), fresh()),
        lambda: step(fresh(dtype=torch.float64), fresh()),
        lambda: step(fresh(mesh), fresh(mesh)),
        lambda: step(same, same),
        lambda: step(same, same.view(2, 2)),
        lambda: step(captured, fresh()),
        lambda: within(torch.no_grad()),
        lambda: within(torch.autocast("cpu")),
        on_side,
        flipped,
    ]
    for _ in range(2):
        for count, variant in enumerate(variants, 1):
            variant()
            variant()
            assert len(runs) >= count
        assert len(runs) == len(variants)


def test_rows_and_borrowed_arguments_reuse_a_recording(pair):
    table = distribute(arange(5, 3), pair)
    step, runs = counted(lambda row: (row[1:], row * 2))
    with side.activate():
        step(distribute(arange(3), pair))
    for i in CALLS:
        lent, borrow = side.borrow(table[i])
        with borrow, side.activate():
            tail, doubled = step(lent)
            assert_same(inspect((tail, doubled)), (arange(5, 3)[i, 1:], arange(5, 3)[i] * 2))
            assert tail.storage_offset() == 3 * i + 1
    assert len(runs) == 1
    strided = compile(lambda row: row.as_strided((2,), (1,), row.storage_offset() + 1) + 0)
    assert [inspect(strided(table[i]))[0] for i in CALLS] == [1, 4, 7, 10, 13]


def test_results_keep_their_aliasing(pair):
    def aliases(x, captured):
        fresh = x * 2
        return x, x[1:], captured, captured[:1], fresh[::2], fresh, fresh, Batch(x.detach(), 1)

    captured, expected_captured = distribute(arange(4), pair), arange(4)
    step = compile(lambda x: aliases(x, captured))
    for i in CALLS:
        x, expected_x = distribute(arange(4) + i, pair), arange(4) + i
        results, expected = step(x), aliases(expected_x, expected_captured)
        assert results[0] is x and results[2] is captured and results[5] is results[6]
        for tensors in (results, expected):
            for tensor in (tensors[1], tensors[3], tensors[4], tensors[7].x):
                tensor.add_(10)
        assert_same(inspect(results[:7]), expected[:7])
    results[4].drop()
    with pytest.raises(amonarch.Dropped):
        results[5] + 1


@pytest.mark.slow
def test_a_recording_keeps_its_captures_alive_until_it_goes(mesh, live_tensors):
    def make():
        total = distribute(torch.zeros(2), mesh)
        return compile(lambda x: total.add_(x * 1).clone())

    step = make()
    assert [inspect(step(mesh.rank("tp")), tp=1)[0] for _ in CALLS] == [1, 2, 3, 4, 5]
    assert live_tensors() == [1] * 4
    del step
    assert live_tensors() == [0] * 4


def test_arguments_and_results_must_not_require_grad(one):
    weight = distribute(arange(2).requires_grad_(), one)
    with pytest.raises(amonarch.RequiresGrad, match="argument"):
        compile(lambda x: x + 1)(weight)
    with pytest.raises(amonarch.RequiresGrad, match="result"):
        compile(lambda: weight + 1)()


def test_every_call_checks_permissions_and_a_refusal_leaks_nothing(pair, live_tensors):
    read, written, x, y = distribute([arange(2) + i for i in range(4)], pair)
    step = compile(lambda x, y: written.add_(read) + x + y.add_(1))
    for _ in range(3):
        for tensor, mutable, error in [
            (read, True, amonarch.Borrowed),
            (x, True, amonarch.Borrowed),
            (written, False, amonarch.MutatingBorrow),
            (y, False, amonarch.MutatingBorrow),
        ]:
            with side.borrow(tensor, mutable)[1], pytest.raises(error):
                step(x, y)
        with side.borrow(read)[1], side.borrow(x)[1]:
            step(x, y)
    assert inspect((written, y))[0].tolist() == [1, 5] and live_tensors() == [4, 0, 4, 0]
    gone = x + 0
    gone.drop()
    with pytest.raises(amonarch.Dropped, match="argument 0"):
        step(gone, y)
    read.drop()
    with pytest.raises(amonarch.Dropped, match="captured"):
        step(x, y)


def test_what_leaves_by_another_way_is_dropped(one):
    leaked = Batch(None, 1)
    x = distribute(arange(2), one)
    compile(lambda x: setattr(leaked, "scale", [x + 1, x[0], x]))(x)
    for tensor, text in zip(leaked.scale, ["Return it", "Return it", "stood for"], strict=True):
        with pytest.raises(amonarch.Dropped, match=text):
            tensor + 1
    assert_same(inspect(x), arange(2))


def test_verify_shows_where_the_second_recording_diverges(one):
    calls = []

    @compile
    def unsteady(x):
        calls.append(None)
        if len(calls) == 1:
            return x + 1
        return x - 1

    x = distribute(arange(2), one)
    unsteady(x)
    with pytest.raises(RuntimeError, match=r"(?s)diverges.*return x \+ 1.*return x - 1"):
        unsteady(x)
    for body in (
        lambda x: x * len(calls),
        lambda x: x * torch.tensor(len(calls)),
        lambda x: len(calls),
    ):
        step = compile(body)
        step(x)
        calls.append(None)
        with pytest.raises(RuntimeError, match="diverges"):
            step(x)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda x: x.sum().item(), "needs a value"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: amonarch.fetch_shard(x), "needs a value"),
        (lambda x: remote(torch.clone)(x), "no propagator"),
        (lambda x: side.borrow(x)[0] is None, "must be dropped there"),
        (lambda x: x.drop(), "drop it after"),
        (lambda x: x.unsqueeze_(0), "copy_"),
        (lambda x: x + torch.rand(()), "random numbers on the controller"),
        (lambda x: torch.ones(2), "local Tensor"),
        (lambda x: x.clone().normal_(generator=torch.Generator()), "pass it as an argument"),
    ],
)
def test_what_cannot_be_replayed_is_refused(one, body, text):
    x = distribute(arange(2), one)
    with pytest.raises(amonarch.UsageError, match=text):
        compile(body)(x)
    assert_same(inspect(x.add_(1)), arange(2) + 1)


def test_meshes_streams_borrows_and_functions_inside(mesh, live_tensors, tmp_path):
    left, right = mesh.slice(dp=0), mesh.slice(dp=1)
    square = remote(lambda t: t * t, propagate=torch.clone)

    @remote(propagate="inspect")
    def log(t):
        with open(tmp_path / os.environ["RANK"], "a") as file:
            file.write(".")

    inner = compile(lambda t: t + 1)

    def body(x, scratch, outer):
        lent, borrow = side.borrow(scratch, mutable=True)
        with borrow, side.activate():
            lent.add_(outer).reduce_("tp")
        log(x)
        moved = inner(square(x + scratch)).to_mesh(right)
        with amonarch.coalescing(), right.activate():
            steps = torch.tensor([1.0, 2.0], device=right.device)
            return (moved + steps * right.rank("tp")).reduce("tp", "stack")

    def run(function):
        scratch, shared = distribute((torch.zeros(2), torch.ones(2)), left)
        outer, borrow = side.borrow(shared)
        with borrow:
            inputs = [distribute(arange(2) + i, left) for i in CALLS]
            results = [function(x, scratch, outer) for x in inputs]
        shared.zero_()
        return inspect(results)

    inner_eager, inner = inner, lambda t: t + 1
    expected = run(body)
    inner = inner_eager
    assert_same(run(compile(body)), expected)
    assert (tmp_path / "1").read_text() == "." * 10 and live_tensors() == [0] * 4


def test_a_compiled_call_inside_coalescing(one):
    x, step = distribute(arange(2), one), compile(lambda x: x * 2)
    with amonarch.coalescing():
        for _ in CALLS:
            x = step(x + 1)
    assert inspect(x).tolist() == [62, 94]


def test_a_replay_draws_what_the_eager_run_would(pair):
    weight = distribute(torch.ones(64, requires_grad=True), pair)
    generator = torch.Generator()
    noise = remote(torch.rand_like, propagate=torch.clone)

    def body(x):
        weight.grad = None
        with pair.vary_rng("dp"):
            y = checkpoint(lambda w: nn.functional.dropout(w * x), weight, use_reentrant=False)
        y.sum().backward()
        return y.detach(), weight.grad, noise(x), x.clone().normal_(generator=generator)

    def run(function):
        torch.manual_seed(1)
        generator.manual_seed(2)
        x = distribute(torch.ones(64), pair)
        return [fetch_all(function(x)).result() for _ in CALLS], torch.rand(1)

    eager, replayed = run(body), run(compile(body))
    assert_same(replayed, eager)
    (first, other_rank), (second, _) = replayed[0][-2:]
    assert torch.equal(first[0], first[1]) and not torch.equal(first[0], other_rank[0])
    assert not any(map(torch.equal, first, second))


@pytest.mark.parametrize("bad_call", [0, 4])
@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
async def test_a_failure_fails_all_results_and_writes_and_names_the_line(mesh, bad_call):
    left, right = mesh.slice(dp=0), mesh.slice(dp=1)
    table, counter = distribute((arange(3), torch.zeros(1)), left)
    unrelated = distribute(arange(2), right)

    @compile
    def stages(index):
        counter.add_(1)
        picked = table.index_select(0, index)
        with side.activate(), right.activate():
            apart = torch.ones(1)
        return picked.reduce("tp").to_mesh(right) + 1, unrelated * 2, apart

    for call in range(7):
        index = (left.rank("tp") * (9 if call == bad_call else 1)).view(1)
        results = stages(index)
        if call != bad_call:
            assert await amonarch.fetch_shard(results[0]) == 2
            continue
        for failed in (*results, counter):
            with pytest.raises(IndexError, match=r"(?s)rank 1 .*picked = table.*results = stages"):
                await failed
        counter.zero_()
    await amonarch.ready([table, unrelated, counter])


async def test_a_failed_argument_or_function_fails_a_replay_and_not_the_next(pair):
    def picky(t):
        if t[0] < 0:
            raise KeyError("negative")
        return t + 0

    step = compile(lambda x: remote(picky, propagate=torch.clone)(x * 2).reduce("dp") + 1)
    x = distribute(arange(2), pair)
    for _ in CALLS:
        with pytest.raises(KeyError, match="negative"):
            await step(x - 1)
        with pytest.raises(ValueError, match="planned"):
            await step(fail_on(2, x)).slice_mesh(dp=0)
        assert inspect(step(x)).tolist() == [1, 5]


@pytest.mark.slow
def test_the_cache_is_bounded_and_warns_once(one, live_tensors):
    held = {}
    step = compile(lambda n: held["tensor"] + n)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(2 * RECORDINGS):
            held["tensor"] = distribute(torch.zeros(1), one)
            last = step(n)
    assert inspect(last) == 2 * RECORDINGS - 1
    (warning,) = [w for w in caught if "recorded anew" in str(w.message)]
    assert warning.filename == __file__
    gc.collect()
    assert live_tensors()[0] == RECORDINGS + 1


def test_a_compiled_method_belongs_to_its_instance(one):
    class Scaler(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.register_buffer("factor", torch.tensor([factor]))

        @compile
        def forward(self, x):
            return x * self.factor

    two, three = distribute([Scaler(2.0), Scaler(3.0)], one)
    x = distribute(torch.ones(1), one)
    assert inspect([two(x), three(x), two(x), three(x)]) == [2, 3, 2, 3]


@pytest.mark.cpu_only("it expects a refusal of CUDA graphs")
def test_backends_and_options_are_checked(one):
    with pytest.raises(amonarch.UsageError, match=r"cudagraphs.*CUDA"):
        compile(lambda x: x + 1, backend="cudagraphs")(distribute(arange(2), one))
    for options in ({"backend": "xla"}, {"warmup": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            compile(len, **options)


@pytest.mark.timeout(400)
@pytest.mark.slow
@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
async def test_inductor_fuses_runs_and_keeps_values_aliases_and_failures(one, capfd):
    def body(x, index):
        y = ((x.t() * 2).sin() + 1).mul_(3)
        z = y.reduce(()) if isinstance(y, amonarch.Tensor) else y.contiguous()
        return y[1:], y, (z.index_select(0, index).cos() * 2).sum(0)

    def fused_kernels():
        from torch._inductor.codecache import PyCodeCache

        return len(PyCodeCache.modules)

    step = compile(body, backend="inductor")
    for i in CALLS:
        local = (arange(3, 4) + i, torch.tensor([3, 0]))
        actual, expected = step(*distribute(local, one)), body(*local)
        for results in (actual, expected):
            results[0].neg_()
        torch.testing.assert_close(inspect(actual), expected)
    with one.activate():
        assert await remote(fused_kernels)() >= 2
    assert "without the backend" not in capfd.readouterr().err
    with pytest.raises(IndexError, match="index_select"):
        await step(*distribute((arange(3, 4), torch.tensor([9, 0])), one))[0]


def test_a_write_through_a_view_made_inside_is_a_write(one):
    weight = distribute(arange(2).requires_grad_(), one)
    step = compile(torch.no_grad()(lambda: weight[:1].add_(1).clone()))
    for _ in CALLS:
        loss = (weight * weight).sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with side.borrow(weight)[1], pytest.raises(amonarch.MutatingBorrow):
        step()


@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
async def test_a_failure_spares_an_input_that_a_result_is_a_view_of(one):
    table = distribute(arange(3), one)
    step = compile(lambda index: (table[:2], table.index_select(0, index)))
    with pytest.raises(IndexError):
        await step(distribute(torch.tensor([9]), one))[1]
    assert inspect(step(distribute(torch.tensor([2]), one))[1]) == 2


def test_changing_a_container_argument_is_refused(one):
    x = distribute(arange(2), one)
    for body, argument in [
        (lambda state: state.update(x=state["x"] + 1), {"x": x}),
        (lambda items: items.append(x + 1), []),
        (lambda batch: setattr(batch, "scale", 3), Batch(x, 1)),
    ]:
        with pytest.raises(amonarch.UsageError, match="return the new value"):
            compile(body)(argument)


def test_rebinding_is_seen_wherever_the_tensor_is_held(one):
    class Settings:
        pass

    def number(value):
        return distribute(torch.tensor([float(value)]), one)

    inner_weight, listed, settings, model = number(0), [number(0)], Settings(), nn.Sequential()
    settings.offsets, model.cache = [0], [number(0)]
    inner = compile(lambda: inner_weight + 0)
    step = compile(lambda s: model(inner() + listed[0] + model.cache[0] + s.offsets[0]))

    def results():
        return {inspect(step(settings)).item() for _ in CALLS}

    assert results() == {0}
    inner_weight = number(1)
    assert results() == {1}
    listed[0] = number(2)
    assert results() == {3}
    model.cache = [number(4)]
    assert results() == {7}
    settings.offsets = [8]
    assert results() == {15}
    model.append(nn.ReLU6())
    assert results() == {6}


def test_seeding_and_forking_inside_draw_what_eager_code_would(one):
    generator = torch.Generator()

    def body():
        first = torch.rand(1)
        with torch.random.fork_rng():
            forked = torch.rand(1)
        return first, forked, torch.rand(1, generator=generator.manual_seed(7))

    def run(function):
        torch.manual_seed(0)
        with one.activate():
            return inspect([function() for _ in CALLS])

    assert_same(run(compile(body)), run(body))


def test_equal_views_and_numbers_give_what_eager_ops_do(one):
    def body(x, counts):
        doubled = x.t().t().view(2, 3).mul_(2)  # a write through views that a replay leaves out
        flat, again = (y := doubled / 3 + 0.1).view(6), y.view(3, 2).view(6)
        return flat, again, y.t().t(), counts * 0.5, y.double() * 0.1, x.t().sum(0) - 2**40

    compiled, local = compile(body), torch.arange(6.0).view(2, 3)
    x, counts = distribute((local, torch.arange(3)), one)
    local = local.to(one.device)  # which keeps the body's writes
    for _ in range(5):
        results = compiled(x, counts)
        assert_same(inspect(results), on_device_of(one, body, local, torch.arange(3)))
