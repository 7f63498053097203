"""Failures follow the data on a device too, though streams go on before they know of them."""

import contextlib
import math
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import rig
import torch
import torch.distributed as dist
from support import Gate, call_on_all, eventually, fail_on, is_gone

import amonarch
from amonarch import Stream, distribute, fetch_shard, inspect, ready, remote
from amonarch.worker.debug import nans

side = Stream("side")
planned = pytest.raises(ValueError, match="planned")


def total(group, x):
    dist.all_reduce(x := x.clone(), group=group)
    return x


hosted_total = remote(total, propagate=lambda group, x: x.clone())


def first(tensor):
    return inspect(tensor.slice_mesh(gpu=0))


def issued(mesh):
    """Waits until the streams have launched all that they can."""
    eventually(lambda: not any(rank.running for rank in mesh.status().result()))


def test_a_late_failure_reaches_what_was_computed_from_it_and_nothing_else(two):
    x = distribute(torch.ones(4), two)
    group = two.process_group("gpu")
    ready([x.reduce("gpu"), hosted_total(group, x)]).result()
    with rig.hold_collectives(two):
        bad, good = amonarch.reduce([fail_on(1, x), x], "gpu")
        written, mended, partly = x.clone().copy_(bad), bad.clone().copy_(x), bad.clone()
        partly[:2].copy_(x[:2])
        lent, borrow = side.borrow(bad)
        with borrow, side.activate():
            aside = lent.clone()
        called = remote(torch.clone, propagate=torch.clone)(bad)
        sent = [bad.to_mesh(two, side), bad.slice_mesh(gpu=0).to_mesh(two)]
        failed = [bad + 1, written, partly, aside, called, *sent, bad.reduce("gpu", "stack")]
        failed.append(hosted_total(group, bad))
        issued(two.slice(gpu=0))
    for tensor in failed:
        with planned:
            first(tensor)
    assert [first(t).tolist() for t in (good, mended, partly[:2])] == [[2] * 4, [1] * 4, [1] * 2]
    assert first(bad.copy_(x)).tolist() == [1] * 4


def test_a_late_failure_passes_through_ranks_that_do_not_know_it_yet(eight):
    pair, far = eight.slice(gpu=slice(2)), eight.slice(gpu=slice(2, 4))
    x = distribute(torch.ones(4), pair)
    with rig.hold_collectives(pair):
        bad = fail_on(1, x).reduce("gpu").slice_mesh(gpu=0).to_mesh(far).reduce("gpu")
        on_host = x.reduce("gpu").cpu().to_mesh(far)
    with planned:
        first(bad)
    assert first(on_host).tolist() == [2] * 4


def test_no_value_leaves_the_workers_before_its_verdict(two, tmp_path):
    def note(x):
        (tmp_path / "ran").touch()

    def echo(pipe):
        pipe.send(pipe.recv().tolist())

    x = distribute(torch.ones(4), two)
    ways = {
        "fetch": first,
        "item": lambda bad: bad[0].item(),
        "await": lambda bad: ready(bad.slice_mesh(gpu=0)).result(),
        "host": lambda bad: inspect(bad.cpu().slice_mesh(gpu=0).to_mesh(two.slice(gpu=1))),
        "function": lambda bad: call_on_all(two, note, bad),
        "save": lambda bad: amonarch.save(bad, tmp_path / "checkpoint").result(),
    }
    for way in ways.values():
        with rig.lag(two, 0.05), planned:
            way(fail_on(1, x).reduce("gpu"))
    assert not (tmp_path / "ran").exists()
    with rig.lag(two, 0.05), two.activate():
        pipe = amonarch.create_pipe(echo)
        pipe.send(fail_on(1, x).reduce("gpu"))
        with planned:
            pipe.recv().result()


def test_an_error_that_garbage_causes_is_not_reported_in_place_of_its_cause(two):
    def fussy(x):
        raise KeyError("this is garbage")

    x = distribute(torch.ones(4), two)
    with rig.lag(two, 0.05), planned:
        first(remote(fussy, propagate=torch.clone)(fail_on(1, x).reduce("gpu")))


@pytest.mark.parametrize("backend", [None, "cudagraphs"])
def test_a_late_failure_fails_a_replay_and_the_next(two, backend):
    state, x = distribute(torch.ones(4), two), distribute(torch.ones(4), two)

    @amonarch.compile(backend=backend)
    def step(x):
        state.add_(x.reduce("gpu"))
        return state.reduce("gpu")

    for _ in range(5):
        assert first(step(x)).tolist() == [2] * 4
    with rig.hold_collectives(two):
        results = [step(x), step(fail_on(1, x)), step(x)]
        issued(two)
    assert first(results[0]).tolist() == [2] * 4
    for failed in (*results[1:], state):
        with planned:
            first(failed)
    state.copy_(x)
    assert first(step(x)).tolist() == [2] * 4


def test_a_replay_on_two_meshes_fails_on_both(two):
    a, b = (distribute(torch.ones(4), two.slice(gpu=rank)) for rank in range(2))
    step = amonarch.compile(lambda a, b: (a.clone(), b.clone()))
    for _ in range(4):
        ready(step(a, b)).result()
    with planned:
        inspect(step(a, fail_on(1, b))[0])
    assert inspect(step(a, b)[0]).tolist() == [1] * 4


def test_an_object_that_keeps_a_doubtful_tensor_fails_with_it(two):
    x = distribute(torch.ones(4), two)
    keep = remote(amonarch.OpaqueRef, propagate=lambda x: amonarch.OpaqueRef(None))
    read = remote(lambda kept: kept.value.clone(), propagate=lambda kept: torch.empty(4).cuda())
    kept = keep(x)
    with rig.hold_collectives(two):
        x.copy_(fail_on(1, x).reduce("gpu"))
        value = read(kept)
        issued(two)
    with planned:
        first(value)


def test_an_exception_spares_the_collectives_before_it(two):
    def raises_after(group, x):
        x = total(group, x)
        if dist.get_rank(group):
            raise ValueError("planned")
        return x

    def raises_before(group, x):
        if dist.get_rank(group):
            raise ValueError("planned")
        return total(group, x)

    group, x = two.process_group("gpu"), distribute(torch.ones(4), two)
    for function in (raises_before, raises_after):
        ready(hosted_total(group, x)).result()
        with rig.hold_collectives(two):
            earlier = hosted_total(group, x)
            broken = remote(function, propagate=lambda group, x: x.clone())(group, x)
            # Its peer may hear of that before it launches, and then waits for `earlier` to end.
            issued(two.slice(gpu=1))
            two.status().result()
        later = hosted_total(group, x)
        assert [first(each).tolist() for each in (earlier, later)] == [[2] * 4] * 2
        with planned:
            first(broken) if function is raises_before else ready(broken).result()
    assert first(broken).tolist() == [2] * 4


def test_a_function_launches_its_collectives_before_its_peer_has_begun(two, tmp_path):
    def several(group, x):
        if dist.get_rank(group):
            gate.wait()
        for _ in range(3):
            x = total(group, x)
        return x

    group, x, pids = two.process_group("gpu"), distribute(torch.ones(4), two), rig.pids(two)
    ready([hosted_total(group, x), x.reduce("gpu")]).result()
    before = rig.counts(pids)[0]
    with Gate(tmp_path) as gate:
        result = remote(several, propagate=lambda group, x: x.clone())(group, x).reduce("gpu")
        eventually(lambda: (rig.counts(pids)[0] - before).collectives == 4)
    assert first(result).tolist() == [16] * 4


def unlike_sizes(group, x):
    return total(group, x[: 1 + dist.get_rank(group)]).tolist()


def one_stays_out(group, x):
    return total(group, x).tolist() if dist.get_rank(group) else None


def nobody_sends(group, x):
    dist.recv(x := x.clone(), 1 - dist.get_rank(group), group)
    return x.tolist()


@pytest.mark.parametrize(
    "mistake, words",
    [(unlike_sizes, "disagree"), (one_stays_out, "disagree"), (nobody_sends, "wait for each")],
)
def test_a_mistake_is_an_error_and_no_hang(two, mistake, words):
    group, x = two.process_group("gpu"), distribute(torch.ones(4), two)
    with pytest.raises(amonarch.UsageError, match=words):
        call_on_all(two, mistake, group, x)
    assert first(hosted_total(group, x)).tolist() == [2] * 4
    assert {fault.detector for fault in rig.detectors.take()} <= {"order"}


def test_a_batch_of_sends_and_receives_is_one_launch(two):
    def ring(group, x):
        peer, received = 1 - dist.get_rank(group), torch.empty_like(x)
        operations = [
            dist.P2POp(op, t, peer, group) for op, t in [(dist.isend, x), (dist.irecv, received)]
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        dist.barrier(group)
        return received.tolist()

    with two.activate():
        x = two.rank("gpu").cuda()
    assert call_on_all(two, ring, two.process_group("gpu"), x) == [1, 0]
    send, receive = rig.collectives(two)[0][-2:]
    assert (send.form, receive.form, send.launch) == ("send", "recv", receive.launch)


def test_backward_has_the_default_group(eight):
    def train(group, x):
        y = x.clone().requires_grad_() * 2
        y.register_hook(lambda grad: dist.all_reduce(grad.contiguous()))
        y.sum().backward()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        model(x).sum().backward()

    before = rig.counts(eight)[0]
    call_on_all(eight, train, eight.process_group("gpu"), distribute(torch.ones(4), eight))
    assert (rig.counts(eight)[0] - before).collectives >= 2


def test_an_error_in_nccl_fails_the_value_and_the_group_connects_anew(two):
    x, pids = ready(distribute(torch.ones(4), two).reduce("gpu")).result(), rig.pids(two)
    with rig.hold_collectives(pids):
        fetched = fetch_shard(x.reduce("gpu"))
        issued(two)
        with rig.nccl_error(pids[:1]):
            error = fetched.exception(30)
    assert isinstance(error, dist.DistNetworkError)
    assert first(x.reduce("gpu")).tolist() == [4] * 4 and rig.pids(two) == pids


def test_a_survivor_fails_what_a_death_has_spoiled_and_lives(tmp_path):
    ways = [
        lambda x: x.reduce("gpu"),
        lambda x: hosted_total(mesh.process_group("gpu"), x),
        lambda x: x.to_mesh(mesh.slice(gpu=slice(None, None, -1))).to_mesh(mesh),
        amonarch.compile(lambda x: x.reduce("gpu"), backend="cudagraphs"),
    ]
    with amonarch.local_mesh(gpu=2, device="cuda", threads=1) as mesh:
        x, pids = distribute(torch.ones(4), mesh), rig.pids(mesh)
        sums = ready([[way(x) for way in ways] for _ in range(4)][-1]).result()
        with rig.hold_collectives(pids[:1]):
            spoiled = [way(x) + 1 for _ in range(2) for way in ways]
            eventually(lambda: rig.counts(pids)[0].unfinished_collectives >= 4)
            with rig.nccl_error(pids[:1]):
                os.kill(pids[1], signal.SIGKILL)
                for tensor in spoiled:
                    with pytest.raises(amonarch.WorkerLost, match="rank 1"):
                        first(tensor)
        assert first(sums[0]).tolist() == [2] * 4
        mesh.restart().result()
        x = distribute(torch.ones(4), mesh)
        for _ in range(4):
            assert [first(way(x))[0] for way in ways] == [2, 2, 1, 2]
        assert rig.pids(mesh)[0] == pids[0]


def nccl_threads(pid):
    """Torch's watchdogs and their monitors."""
    found = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith(("pt_nccl_watchdg", "pt_nccl_heartbt")):
                found.add(task.name)
    return found


def test_torchs_watchdog_ends_no_worker_whose_communicator_has_failed(monkeypatch):
    def break_a_collective():
        x = ready(distribute(torch.ones(4), mesh).reduce("gpu")).result()
        watchdogs = nccl_threads(pids[0])
        with rig.hold_collectives(pids):
            fetched = fetch_shard(x.reduce("gpu"))
            issued(mesh)
            with rig.nccl_error(pids[:1]):
                return fetched.exception(30), watchdogs

    # As `torchrun` would leave it, but without the minute for which torch first waits for a dump.
    deadly = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "1"}
    for name, value in (deadly | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1"}).items():
        monkeypatch.setenv(name, value)
    with amonarch.local_mesh(gpu=2, device="cuda", threads=1) as mesh:
        pids = rig.pids(mesh)
        error, watchdogs = break_a_collective()
        assert watchdogs and isinstance(error, dist.DistNetworkError)
        eventually(lambda: not watchdogs & nccl_threads(pids[0]))  # so none can strike later
        assert rig.pids(mesh) == pids

        # The same scene does end a worker that has those settings back.
        call_on_all(mesh, lambda: os.environ.update(deadly))
        break_a_collective()
        eventually(lambda: is_gone(pids[0]))
        with pytest.raises(amonarch.WorkerLost):
            call_on_all(mesh, os.getpid)


@pytest.mark.parametrize("backend", ["eager", None, "cudagraphs"])
def test_detect_nan_reads_the_device_and_its_failure_follows_the_data(two, backend):
    def body(x):
        with two.detect_nan():
            return (x * 2).reduce("gpu")

    def pretend():
        """Kernels compute nothing here, so probes find what `found` has, and else zeros."""
        read = nans._Extremes.of

        def extremes(tensor):
            value = extremes.found.pop() if extremes.found else 0.0
            return read(tensor)._replace(low=value, high=value)

        extremes.found = []
        mock.patch.object(nans._Extremes, "of", extremes).start()

    step = body if backend == "eager" else amonarch.compile(body, backend=backend)
    x = distribute(torch.ones(4), two)
    call_on_all(two, pretend)
    try:
        ready([step(x) for _ in range(4)]).result()
        call_on_all(two.slice(gpu=1), lambda: nans._Extremes.of.found.append(math.nan))
        with pytest.raises(FloatingPointError, match=r"mul.* made a NaN"):
            first(step(x))
        ready(step(x)).result()
    finally:
        call_on_all(two, lambda: mock.patch.stopall())


def test_no_room_for_the_result_of_a_first_all_to_all_loses_no_worker(two):
    def limit(fraction):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(fraction)

    pids, full = rig.pids(two), two.slice(gpu=1)
    with Stream("not yet paired").activate():
        x = ready(distribute(torch.ones(2, 1 << 22), two)).result()
        call_on_all(full, limit, 1e-6)
        error = ready(x.reduce("gpu", "stack", scatter=True).slice_mesh(gpu=0)).exception(60)
        call_on_all(full, limit, 1.0)
        assert isinstance(error, torch.OutOfMemoryError) and rig.pids(two) == pids
        assert first(x.reduce("gpu", "stack", scatter=True)).all()
