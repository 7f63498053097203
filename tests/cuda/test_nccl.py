"""What `reduce` and `to_mesh` ask of NCCL, and that no stream waits for a peer to ask it."""

from unittest import mock

import pytest
import rig
import torch
from support import Gate, assert_same, call_on_all, eventually, per_rank

import amonarch
from amonarch import Stream, distribute, fetch_all, inspect, ready
from amonarch.checkpoint import shards

MIB = 1 << 20
side = Stream("side")


class Watch:
    """The calls of NCCL, the launches and the memory of a block, on the mesh's first rank."""

    def __init__(self, mesh):
        self.mesh = mesh

    def __enter__(self):
        self._before = call_on_all(self.mesh, self._memory)[0]
        self._counts, self._seen = rig.counts(self.mesh)[0], len(rig.collectives(self.mesh)[0])
        return self

    @staticmethod
    def _memory():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated(), peak

    def __exit__(self, *_):
        self.extra_bytes = call_on_all(self.mesh, self._memory)[0][1] - self._before[0]
        self.counts = rig.counts(self.mesh)[0] - self._counts
        self.calls = rig.collectives(self.mesh)[0][self._seen :]
        self.forms = [(call.form, call.count) for call in self.calls]


def empty(mesh, *shape, dtype=torch.bfloat16):
    with mesh.activate():
        return torch.empty(shape, dtype=dtype, device="cuda")


def address(tensor):
    return call_on_all(tensor.mesh, torch.Tensor.data_ptr, tensor)[0]


@pytest.mark.parametrize(
    "reduction, dtype",
    [
        *(("sum", torch.float16), ("avg", torch.bfloat16), ("prod", torch.float32)),
        *(("min", torch.int32), ("max", torch.int64)),
    ],
)
def test_an_all_reduce_runs_on_the_tensor_itself(two, reduction, dtype):
    x = empty(two, 4 * MIB, 2, dtype=dtype).t()
    with Watch(two) as seen:
        x.reduce_("gpu", reduction)
    (call,) = seen.calls
    assert (call.op, call.count, call.input, call.output) == (reduction, 8 * MIB, *[address(x)] * 2)
    assert (seen.counts.launches, seen.extra_bytes) == (1, 0)


@pytest.mark.parametrize(
    "reduction, scatter, form",
    [("avg", True, "reduce_scatter"), ("stack", False, "all_gather"), ("stack", True, None)],
)
def test_scatters_and_gathers_go_from_the_tensor_to_the_result(two, reduction, scatter, form):
    x = empty(two, 2, 16 * MIB)
    with Watch(two) as seen:
        y = x.reduce("gpu", reduction, scatter)
    own_parts = int(scatter and reduction == "stack")  # an all-to-all does not send to itself
    assert (seen.counts.kernels, seen.counts.copies, seen.extra_bytes) == (0, own_parts, y.nbytes)
    assert len({call.launch for call in seen.calls}) == 1
    if form is not None:
        assert [(c.form, c.input, c.output) for c in seen.calls] == [(form, address(x), address(y))]


def test_many_tensors_are_one_launch_and_are_not_packed(two):
    flat = empty(two, 100, 1000)
    tensors = [*flat, empty(two, 7, dtype=torch.float32), empty(two, 0)]
    with Watch(two) as seen:
        amonarch.reduce_(tensors, "gpu", "avg")
    assert len(seen.calls) == 101 and len({call.launch for call in seen.calls}) == 1
    assert (seen.counts.kernels, seen.counts.copies, seen.extra_bytes) == (0, 0, 0)


@pytest.mark.parametrize("reduction, dtype", [("max", torch.float32), ("bxor", torch.int32)])
def test_what_needs_scratch_memory_takes_it_in_pieces(two, reduction, dtype):
    x = empty(two, 64 * MIB, dtype=dtype)
    with Watch(two) as seen:
        x.reduce_("gpu", reduction)
    assert seen.extra_bytes <= x.nbytes // 8


@pytest.mark.parametrize("scatter", [False, True])
def test_more_than_two_ranks_add_float16_in_float32(eight, scatter):
    four = eight.slice(gpu=slice(4))
    x, small = empty(four, 4, 8 * MIB, dtype=torch.float16), empty(four, 9, 4, dtype=torch.float16)
    with Watch(four) as seen:
        y = x.reduce("gpu", "avg", scatter)
    assert {call.dtype for call in seen.calls} == {"float32"}
    assert seen.extra_bytes <= y.nbytes + 24 * MIB
    with Watch(four) as seen:
        amonarch.reduce([*small], "gpu", "sum", scatter)
    assert len(seen.calls) == 9 and len({call.launch for call in seen.calls}) == 1


def on_device(mesh, values):
    """Each rank's own value. Only copies and NCCL carry values on the null runtime."""
    return per_rank(mesh, values).cuda()


def test_values_arrive_where_they_belong(eight):
    four = eight.slice(gpu=slice(4))
    values = torch.arange(48.0).view(4, 4, 3)
    x = on_device(four, list(values))
    assert_same(fetch_all(x.reduce("gpu")).result(), [values.sum(0)] * 4)
    assert_same(fetch_all(x.reduce("gpu", "stack")).result(), [values] * 4)
    assert_same(fetch_all(x.reduce("gpu", "avg", True)).result(), list(values.mean(0)))
    assert_same(fetch_all(x.reduce("gpu", "stack", True)).result(), list(values.transpose(0, 1)))
    swapped = x.clone().reduce_("gpu", "stack", True)
    assert_same(fetch_all(swapped).result(), list(values.transpose(0, 1)))
    total, on_host = amonarch.reduce([x, x.cpu()], "gpu")
    assert_same(inspect([total, on_host]), [values.sum(0)] * 2)
    amonarch.reduce_([x, x[1:3], x], "gpu")
    assert_same(inspect(x), values.sum(0))


def test_a_stream_launches_while_its_peer_has_not_begun(two, tmp_path):
    x = ready(distribute(torch.ones(4), two).reduce("gpu")).result()
    pids, before = rig.pids(two), rig.counts(two)[0]
    with Gate(tmp_path) as gate:
        gate.hold(distribute(torch.ones(1), two.slice(gpu=1)))
        for _ in range(5):
            x = x.reduce("gpu")
        eventually(lambda: (rig.counts(pids)[0] - before).collectives == 5)
    assert inspect(x).tolist() == [64] * 4


@pytest.mark.parametrize("compiled", [False, True])
def test_streams_launch_in_the_order_of_issue(two, tmp_path, compiled):
    gate, group = Gate(tmp_path), two.process_group("gpu")

    def total(group, x):
        torch.distributed.all_reduce(x := x.clone(), group=group)
        return x

    def issue(x, y):
        first = amonarch.remote(total, propagate=lambda _, x: x.clone())(group, gate.hold(x))
        second = x.reduce("gpu")
        with side.activate():
            return first, second, y.reduce("gpu")

    x, y = distribute(torch.ones(1), two), distribute(torch.ones(2), two).to_mesh(two, side)
    with Watch(two) as seen:
        with gate:
            results = (amonarch.compile(issue) if compiled else issue)(x, y)
            eventually(lambda: all(len(rank.running) == 2 for rank in two.status().result()))
        assert [result.tolist() for result in inspect(results)] == [[2], [2], [2, 2]]
    assert [count for _, count in seen.forms] == [1, 1, 2]


def test_a_sender_runs_ahead_of_its_receiver(eight, tmp_path):
    sender, receiver = eight.slice(gpu=2), eight.slice(gpu=5)
    x, zeros = distribute(torch.ones(4), sender), distribute(torch.zeros(4), sender)
    with Gate(tmp_path) as gate:
        gate.hold(distribute(torch.ones(1), receiver))
        first = x.to_mesh(receiver)  # even this one, which connects
        x.copy_(zeros)
        second = x.to_mesh(receiver)
        assert amonarch.fetch_shard(x).result(30).tolist() == [0] * 4
    assert [each.tolist() for each in inspect([first, second])] == [[1] * 4, [0] * 4]


def test_a_sender_that_is_far_ahead_waits(two):
    sender, receiver = two.slice(gpu=0), two.slice(gpu=1)
    x, pids = empty(sender, 32 * MIB), rig.pids(two)
    ready(x.to_mesh(receiver)).result()
    with Watch(sender) as seen:
        before = rig.counts(pids)[0]
        with rig.hold(pids[1:]):
            for _ in range(12):
                y = x.to_mesh(receiver)
            eventually(lambda: (rig.counts(pids)[0] - before).collectives >= 4)
        ready(y).result()
    assert seen.extra_bytes <= 5 * x.nbytes


@pytest.mark.parametrize("stream", [None, side])
def test_a_broadcast_and_a_cycle_are_each_one_launch(eight, stream):
    four = eight.slice(gpu=slice(4))
    x = on_device(four, [torch.full([3], float(rank)) for rank in range(4)])
    with Watch(four) as seen:
        everywhere = fetch_all(x.slice_mesh(gpu=0).to_mesh(four, stream)).result()
    assert seen.forms == [("broadcast", 12)] and everywhere[3].tolist() == [0] * 3
    with Watch(four) as seen:
        mirrored = x.to_mesh(four.slice(gpu=slice(None, None, -1)), stream)
        assert [each[0] for each in fetch_all(mirrored).result()] == [0, 1, 2, 3]
    assert seen.forms == [("send", 12), ("recv", 12)]
    assert len({(call.launch, call.communicator) for call in seen.calls}) == 1
    shifted = x.slice_mesh(gpu=slice(3)).to_mesh(four.slice(gpu=slice(1, 4)), stream)
    assert [each[0] for each in fetch_all(shifted).result()] == [0, 1, 2]


@pytest.mark.parametrize("how", ["gather", "swap"])
def test_memory_is_reused_while_the_device_lags(two, how):
    shard, main, pids = empty(two, 8 * MIB), Stream("main"), rig.pids(two)

    def layers(count):
        for _ in range(count):
            lent, borrow = side.borrow(shard)
            with borrow, side.activate():
                if how == "gather":
                    full = lent.reduce("gpu", "stack")
                else:
                    full = lent.to_mesh(two.slice(gpu=slice(None, None, -1))).to_mesh(two)
            weight, borrow = main.borrow(full)
            with borrow:
                last = weight.sum()
            full.drop()
        return last

    ready(layers(2)).result()
    before = rig.counts(pids)[0]
    with rig.hold(pids):
        last = layers(24)
        eventually(lambda: (rig.counts(pids)[0] - before).collectives >= 24)
        eventually(lambda: not any(rank.running for rank in two.status().result()))
    ready(last).result()
    assert (rig.counts(pids)[0] - before).device_bytes <= 4 * shard.nbytes


def test_a_borrow_that_is_never_returned_keeps_its_memory_from_the_owner(one):
    x = ready(empty(one, MIB)).result()
    with rig.hold(one):
        lent, borrow = side.borrow(x)
        with side.activate():
            copy = lent.clone()
        del x, lent, borrow
        eventually(lambda: not one.status().result()[0].running)
        fresh = [empty(one, MIB).zero_() for _ in range(3)]
        eventually(lambda: not one.status().result()[0].running)
    ready([copy, fresh]).result()


@pytest.mark.parametrize("in_function", [False, True])
def test_a_copy_that_does_not_block_has_landed_when_it_is_read(one, in_function):
    def download(x):
        return x.to("cpu", non_blocking=True)

    for start in range(4):  # later calls of an op take a shorter path
        x = distribute(torch.arange(4.0) + start, one)
        with rig.lag(one, 0.05):
            if in_function:
                (value,) = call_on_all(one, download, x)
            else:
                value = inspect(download(x))
        assert value.tolist() == [start, start + 1, start + 2, start + 3]


def test_work_is_complete_only_when_the_device_has_finished_it(one):
    def progress():
        return one.status().result()[0].first_uncompleted_ident["main"]

    x, pids = ready(empty(one, 4)).result(), rig.pids(one)
    before = progress()
    with rig.hold(pids):
        fetched = amonarch.fetch_shard(x + 1)
        eventually(lambda: rig.counts(pids)[0].unfinished >= 2)
        held = progress()
        assert not fetched.done()
    fetched.result()
    assert held <= before + 1 and progress() >= held + 2


def test_collectives_do_not_queue_behind_a_checkpoint_being_written(two, tmp_path):
    def slow_down():
        write = shards.write
        mock.patch.object(shards, "write", lambda *args: (gate.wait(), write(*args))[1]).start()

    x = distribute(torch.ones(1), two)
    with Gate(tmp_path) as gate:
        call_on_all(two, slow_down)
        saving = amonarch.save(x, tmp_path / "checkpoint")
        eventually(gate.reached)
        assert amonarch.fetch_shard(x.reduce("gpu")).result(timeout=30) == 2
    saving.result()
    call_on_all(two, lambda: mock.patch.stopall())
