import dataclasses
import os
import sys
import threading
from collections import deque

import pytest
import torch
from support import Gate, assert_same, eventually, fail_on, per_rank

import amonarch
from amonarch import OpaqueRef, RemoteException, distribute, fetch_all, inspect, remote


@pytest.fixture
def x(pair):
    return per_rank(pair, [torch.arange(4.0), torch.arange(4.0) + 10]).clone()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_annotations_may_name_what_is_not_defined(x):
    names = {"__name__": "__main__", "dataclasses": dataclasses, "unsendable": threading.Lock()}
    exec("@dataclasses.dataclass\nclass Link:\n count: int\n rest: Link | None", names)
    exec("def head(t: Unknown, link: Link): return t[:1].tolist() * link.count", names)
    assert remote(names["head"]).call_on_shard_and_fetch(x, names["Link"](2, None)).result() == [
        0,
        0,
    ]
    exec("def double(t: Unknown): return t * 2", names)
    for step in [amonarch.compile(names["double"])] * 3:
        assert inspect(step(x)).tolist() == [0, 2, 4, 6]
    names["Unknown"] = int
    assert names["head"].__annotations__["t"] is int


@dataclasses.dataclass
class Summary:
    largest: torch.Tensor
    count: int


async def test_without_a_propagator_shapes_may_depend_on_data(x):
    @remote
    def summarise(t, *, count):
        return {"summary": Summary(t.topk(count).values, count), "odd": t[t % 2 == 1]}

    result = await summarise(x, count=2)
    assert result["summary"].count == 2 and result["odd"].mesh == x.mesh
    assert_same(inspect(result["summary"].largest, dp=1), torch.tensor([13.0, 12]))
    assert_same(inspect(result["odd"]), torch.tensor([1.0, 3]))


@pytest.mark.parametrize(
    "fn", [lambda t: t[t > 2], lambda t: float(t[0]), lambda t: [1] * int(t[0])]
)
async def test_shapes_and_values_must_agree(x, fn):
    with pytest.raises(amonarch.RanksDisagree, match=r"rank 0 .* rank 2 "):
        await remote(fn)(x)


async def test_a_call_takes_its_place_in_the_stream_when_it_is_made(x):
    future = remote(torch.clone)(x)
    x.zero_()
    assert_same(inspect(await future), torch.arange(4.0))


def test_a_propagator_gives_handles_at_once(x, tmp_path):
    seen = []

    def shapes(t, gate):
        seen.append(t.shape)
        return t.new_empty(2, 4), "label"

    @remote(propagate=shapes)
    def twice(t, gate):
        gate.wait()
        return torch.stack([t, -t], 1).t(), "label"

    with Gate(tmp_path) as gate:
        stacked, label = twice(x, gate)
        assert (stacked.shape, label, seen) == ((2, 4), "label", [(4,)])
    assert_same(inspect(stacked.view(-1)), torch.cat([torch.arange(4.0), -torch.arange(4.0)]))


def test_a_propagators_aliases_and_writes_stand_for_the_functions(x):
    def bump_and_view(t):
        fresh = t * 2
        return t.add_(1)[1:], fresh, fresh[:2]

    tail, fresh, head = remote(bump_and_view, propagate="mocked")(x)
    tail.neg_()
    head.zero_()
    assert_same(
        inspect((x, fresh)), (torch.tensor([1.0, -2, -3, -4]), torch.tensor([0.0, 0, 4, 6]))
    )
    with amonarch.Stream("side").borrow(x)[1], pytest.raises(amonarch.MutatingBorrow):
        remote(bump_and_view, propagate=bump_and_view)(x)


def test_a_propagator_may_return_its_argument_for_a_result_like_it(x):
    y = remote(lambda t: t + 1, propagate=lambda t: t)(x)
    assert_same(inspect((x, y)), (torch.arange(4.0), torch.arange(4.0) + 1))


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda t: t[:2] + 0, r"shape \(2,\).*shape \(4,\)"),
        (lambda t: t.long(), "int64.*float32"),
        (lambda t: (t, t), "was promised"),
        (lambda t: OpaqueRef(t), "OpaqueRef"),
    ],
)
def test_the_worker_checks_the_promise(x, fn, text):
    with pytest.raises(RemoteException, match=f"<lambda> returned.*{text}"):
        inspect(remote(fn, propagate=torch.empty_like)(x))


def test_cached_blocks_once_for_each_signature_and_runs_once_for_each_call(x, tmp_path):
    log = tmp_path / "calls"

    @remote(propagate="cached")
    def repeat(t, times):
        with open(log, "a") as file:
            file.write(".")
        return t.repeat(times)

    assert repeat(x, 2).shape == (8,) and repeat(x, 3).shape == (12,)
    with Gate(tmp_path) as gate:
        later = repeat(gate.hold(x), 2)
    assert_same(inspect(later), torch.arange(4.0).repeat(2))
    assert log.read_text() == "." * 6


async def test_calls_without_handles_give_futures(pair, x, tmp_path):
    touch = remote(lambda: (tmp_path / os.environ["RANK"]).touch() or 5, propagate="inspect")
    with pair.activate():
        assert await touch() is None and sorted(os.listdir(tmp_path)) == ["0", "2"]
        assert await remote("math.hypot")(3, 4) == 5
        assert await remote(lambda: 3, propagate="cached")() == 3
    assert await remote(lambda t: None, propagate=lambda t: None)(x) is None
    with pytest.raises(amonarch.UsageError, match="activate"):
        touch()


async def test_plain_results_from_one_rank_or_all(x, tmp_path):
    @remote
    def describe(t, scale):
        (tmp_path / os.environ["RANK"]).touch()
        return {"first": float(t[0]) * scale, "tensor": t[t > 2], "sparse": t.to_sparse()}

    result = await describe.call_on_shard_and_fetch(x, scale=2, shard={"dp": 1})
    assert result["first"] == 20 and os.listdir(tmp_path) == ["2"]
    assert_same(result["sparse"].to_dense(), torch.arange(4.0) + 10)
    assert [len(r["tensor"]) for r in await describe.call_on_all_and_fetch(x, 1)] == [1, 4]


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t.data[1:].zero_(),
        pytest.param(lambda t: t.numpy().fill(3), marks=pytest.mark.cpu_only("numpy has no GPU")),
    ],
)
async def test_arguments_are_read_only_unless_declared(x, write):
    def scribble(other, target):
        write(target)

    await remote(scribble, mutates=["target"])(x + 0, x)
    assert not torch.equal(inspect(x), torch.arange(4.0))
    fresh = distribute(torch.arange(4.0), x.mesh)
    with pytest.raises(RemoteException, match=r"wrote to argument 'target'.*mutates"):
        await remote(scribble)(x, fresh)
    with pytest.raises(RemoteException, match="wrote to"):
        await fresh


async def test_a_result_never_aliases_what_the_function_can_still_reach(x):
    view = await remote(lambda t: t[:2])(x)
    with x.mesh.activate():
        held = await remote(lambda: OpaqueRef(torch.ones(2)))()
    value = await remote(lambda ref: ref.value)(held)
    view.zero_()
    await remote(lambda ref: ref.value.neg_().sum().item(), mutates=["ref"])(held)
    assert_same(inspect((x, value)), (torch.arange(4.0), torch.ones(2)))


async def test_a_call_that_would_cut_the_gradient_is_refused(x):
    x.requires_grad_()
    with pytest.raises(amonarch.RequiresGrad, match=r"REQUIRES_GRAD.*'t'.*no_grad"):
        remote(lambda t: t * 2, propagate=torch.clone)(x)
    with pytest.raises(amonarch.RequiresGrad):
        await remote(lambda t: t * 2)(x)
    assert await remote(lambda t: t.numel())(x) == 4
    with torch.no_grad():
        assert not remote(lambda t: t * 2, propagate=torch.clone)(x).requires_grad


async def test_functions_see_their_closure_as_it_is_at_the_call(x):
    scale = 2
    scaled = remote(lambda: x * scale)
    first = await scaled()
    scale = 3
    helper = remote(lambda t: t + 1)
    assert inspect([first[1], (await scaled())[1]]) == [2, 3]
    assert inspect((await remote(lambda t: helper(t))(x))[0]) == 1


async def test_functions_follow_the_callers_modes(x):
    look = remote(lambda t: (torch.is_grad_enabled(), (t[None] @ t[:, None]).dtype))
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
        inside = look(x)
    assert await inside == (False, torch.bfloat16) and await look(x) == (True, torch.float32)


async def test_functions_draw_the_same_numbers_beside_a_busy_stream(x, tmp_path):
    def draw():
        torch.manual_seed(5)
        with amonarch.Stream("side").activate(), x.mesh.activate():
            return remote(lambda: torch.rand(3) + torch.randn(3)).call_on_all_and_fetch()

    alone = await draw()
    with Gate(tmp_path) as gate:
        gate.hold(x)
        eventually(gate.reached)
        assert_same(await draw(), [alone[0]] * 2)


async def test_what_cannot_be_sent_is_named_and_the_mesh_lives(x, tmp_path, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(amonarch.UsageError, match=r"'lock', a lock.*OpaqueRef"):
        remote(lambda t: lock)(x)
    with pytest.raises(amonarch.UsageError, match=r"arguments of.*generator"):
        remote(lambda t, more: t)(x, (i for i in ()))
    with pytest.raises(amonarch.LocalTensor, match="'more'"):
        remote(lambda t, more: t)(x, torch.ones(4))
    with pytest.raises(TypeError, match="missing a required argument"):
        remote(lambda t, more: t)(x)
    with pytest.raises(ValueError, match="parameters of"):
        remote(lambda t: t, mutates=["u"])
    with pytest.raises(ValueError, match="propagate must be"):
        remote(len, propagate="cache")
    monkeypatch.setitem(sys.modules, "only_here", type(sys)("only_here"))
    with pytest.raises(ModuleNotFoundError, match="only_here"):
        await remote(lambda t: __import__("only_here"))(x)
    with pytest.raises(RemoteException, match="no_such_package"):
        await remote("no_such_package.function")(x)
    with pytest.raises(RemoteException, match="lock"):
        await remote(lambda t: threading.Lock())(x)
    assert_same(inspect(x), torch.arange(4.0))


async def test_an_opaque_object_lives_on_the_workers_until_its_handle_goes(x, tmp_path):
    class Counter:
        total = 0

        def __del__(self):
            (tmp_path / os.environ["RANK"]).touch()

    @remote(propagate="inspect", mutates=["counter"])
    def count(counter, t):
        counter.value.total += float(t[0])

    with x.mesh.activate():
        counter = remote(lambda: OpaqueRef(Counter()), propagate=lambda: OpaqueRef(None))()
    assert isinstance(counter, OpaqueRef) and await counter is counter
    assert (counter.mesh, counter.stream.name) == (x.mesh, "main")
    count(counter, x)
    count(counter, x + 1)
    assert await remote(lambda c: c.value.total).call_on_all_and_fetch(counter) == [1, 21]
    for use in (lambda c: c.value, lambda c: setattr(c, "value", 1), fetch_all):
        with pytest.raises(amonarch.UsageError, match="remote function"):
            use(counter)
    assert not os.listdir(tmp_path)
    del counter
    eventually(lambda: len(os.listdir(tmp_path)) == 2)


async def test_an_opaque_object_fails_with_a_call_that_mutates_it(x):
    ref = await remote(lambda t: OpaqueRef([]))(x)
    failed = fail_on(0, x)
    with pytest.raises(ValueError, match="planned"):
        await remote(lambda ref, t: None)(ref, failed)
    await ref
    remote(lambda ref, t: None, mutates=["ref"])(ref, failed)
    with pytest.raises(ValueError, match="planned"):
        await ref


async def test_a_class_that_goes_by_value_is_unchanged_when_it_comes_back(x):
    notes = []

    class Noting:
        def note(self):
            notes.append(1)

    returned = await remote(lambda t, value: value)(x, Noting())
    returned.note()
    assert type(returned) is Noting and notes == [1]


@pytest.mark.parametrize("values", [(torch.float32, torch.float64), map(deque, ("a", "b"))])
async def test_any_kind_of_value_must_agree(pair, values):
    with pytest.raises(amonarch.RanksDisagree):
        await remote(lambda rank, values: values[rank])(pair.rank("dp"), list(values))


async def test_a_modules_parameters_stay_parameters(x):
    def weight_gradient(model, t):
        model(t).sum().backward()
        return model.weight.grad

    with x.mesh.activate():
        model = await remote(lambda: torch.nn.Linear(4, 1)).call_on_shard_and_fetch()
    assert isinstance(model.weight, torch.nn.Parameter) and model.weight.requires_grad
    gradient = remote(weight_gradient).call_on_shard_and_fetch(distribute(model, x.mesh), x)
    assert_same(await gradient, torch.arange(4.0)[None])


async def test_a_call_leaves_no_state_behind(x):
    def make():
        seen = []
        return lambda t: (seen.append(1), torch.set_default_device("meta"), len(seen))[-1]

    assert [await remote(make())(x) for _ in range(3)] == [1, 1, 1]
    assert inspect(x.mesh.rank("dp"), dp=1) == 1


async def test_an_opaque_object_in_a_cycle_is_freed(one, tmp_path):
    class Cyclic:
        def __init__(self):
            self.itself = self

        def __del__(self):
            (tmp_path / "freed").touch()

    with one.activate():
        await remote(lambda: OpaqueRef(Cyclic()))()
    eventually((tmp_path / "freed").exists)
