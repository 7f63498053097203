"""SPMD code whose members do not fit together gets an error, and leaves the group in step."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import amonarch
from amonarch import Stream, remote
from amonarch.worker.comms.deadlocks import Need, Standstill, deadlocked


def other(group):
    return dist.get_global_rank(group, 1 - group.rank())


def total(group, value):
    dist.all_reduce(result := torch.tensor(value), group=group)
    return result.item()


def on_all(fn, *args):
    return remote(fn).call_on_all_and_fetch(*args)


def gathers_unlike(group):
    root, mine = dist.get_global_rank(group, 0), torch.ones(2 + group.rank())
    dist.gather(mine, None if group.rank() else [mine + 0, mine + 0], root, group)


def scatters_unlike(group):
    root, mine = dist.get_global_rank(group, 0), torch.ones(2 + group.rank())
    dist.scatter(mine, None if group.rank() else [mine + 0, mine + 0], root, group)


def splits_unlike(group):
    dist.all_to_all_single(torch.empty(4), torch.ones(4), [2, 2], [1, 3], group)


OPS, DTYPES = [dist.ReduceOp.SUM, dist.ReduceOp.MAX], [torch.float32, torch.int32]
DISAGREEMENTS = [
    (lambda g: dist.all_reduce(torch.ones(2), OPS[g.rank()], g), "by SUM\n.*by MAX"),
    (lambda g: g.allreduce(torch.ones(2), OPS[g.rank()]), "by SUM\n.*by MAX"),
    (lambda g: dist.broadcast(torch.ones(2), other(g), g), "root 2\n.*root 0"),
    (lambda g: dist.reduce(torch.ones(2), other(g), group=g), "root 2\n.*root 0"),
    (lambda g: dist.all_reduce(torch.ones(2, dtype=DTYPES[g.rank()]), group=g), "int32"),
    (lambda g: dist.all_reduce(torch.ones(2 + g.rank(), 3 - g.rank()), group=g), r"\[3, 2\]"),
    (gathers_unlike, r"gather of float32\[3\]"),
    (scatters_unlike, r"scatter of float32\[3\]"),
    (splits_unlike, r"sending float32\[1\], float32\[3\] and expecting float32\[2\]"),
]


async def test_collectives_that_differ(pair):
    group = pair.process_group("dp")
    for value, (fn, text) in enumerate(DISAGREEMENTS):
        wrong, behind = on_all(fn, group), on_all(total, group, value)
        with pytest.raises(amonarch.UsageError, match=text):
            await wrong
        assert await behind == [2 * value] * 2


def by_rank(first, second):
    return lambda group: (second if group.rank() else first)(group)


def sends(*shape, **options):
    return lambda group: dist.send(torch.ones(shape, **options), other(group), group)


def receives(*shape, tag=0):
    return lambda group: dist.recv(torch.ones(shape), other(group), group, tag)


def returns(group):
    pass


DEADLOCKS = [
    (returns, receives(2), "rank 0: has returned\n  rank 2: waits to receive"),
    (sends(2), returns, "rank 0: waits to send float32.2. to rank 2\n  rank 2: has returned"),
    (returns, lambda g: dist.recv(torch.ones(2), group=g), "from any rank"),
    (returns, lambda g: dist.isend(torch.ones(2), other(g), g) and None, "waits to send"),
    (receives(2), receives(2), "from rank 2\n.*from rank 0"),
    (sends(2), sends(2), "to rank 2\n.*to rank 0"),
    (sends(99), receives(2), r"send float32\[99\].*\n.*receive float32\[2\]"),
    (sends(2, dtype=torch.int32), receives(2), "send int32"),
    (sends(2), receives(2, tag=5), "with tag 5"),
    (dist.barrier, receives(2), "calls barrier.*\n.*waits to receive"),
]


async def test_waits_that_cannot_end(mesh, pair):
    group, side = pair.process_group("dp"), Stream("side")
    issued = []
    for value, (first, second, text) in enumerate(DEADLOCKS):
        with (side if value % 2 else Stream("main")).activate():
            wrong = on_all(by_rank(first, second), group)
            issued.append((wrong, text, on_all(total, group, value)))
    for value, (wrong, text, behind) in enumerate(issued):
        with pytest.raises(amonarch.UsageError, match=text):
            await wrong
        assert await behind == [2 * value] * 2


async def test_a_cycle_through_several_groups(mesh):
    def cycle(dp, tp):
        for group in (dp, tp) if dist.get_rank() in (0, 3) else (tp, dp):
            dist.barrier(group)

    groups = mesh.process_group("dp"), mesh.process_group("tp")
    with pytest.raises(amonarch.UsageError, match=r"rank 3: calls barrier .* ranks \[1, 3\]"):
        await on_all(cycle, *groups)
    assert await on_all(lambda dp, tp: total(dp, total(tp, 1)), *groups) == [4] * 4


async def test_a_late_peer_is_no_deadlock(pair):
    def exchange(group):
        received = torch.zeros(2)
        if group.rank():
            time.sleep(0.4)
            source = dist.recv(received, group=group)
            late = threading.Timer(0.4, sends(2), [group])
            late.start()
            dist.recv(received, source, group)  # which needs the other thread's send
            late.join()
        else:
            sends(2)(group)
            dist.recv(received, other(group), group)
            dist.send(received + 1, other(group), group)
        return received.tolist()

    assert await on_all(exchange, pair.process_group("dp")) == [[1, 1], [2, 2]]


async def test_caught_errors_leave_the_ranks_in_step(pair):
    def stubborn(group):
        for _ in range(3 * group.rank()):
            with pytest.raises(amonarch.UsageError, match="has returned"):
                total(group, 1000)

    def impatient(group):
        if group.rank():
            with pytest.raises(amonarch.UsageError, match="has returned"):
                receives(2)(group)

    group = pair.process_group("dp")
    for fn in (stubborn, impatient):
        caught, behind = on_all(fn, group), on_all(total, group, 1)
        assert await caught == [None] * 2 and await behind == [2] * 2


def waits(rank, peers, offers=(), *, pooled=False, alone=True):
    need = Need((f"to {rank}",), 1, peers, pooled)
    return Standstill("main", "call", rank, "", need, {f"to {peer}": 1 for peer in offers}, alone)


@pytest.mark.parametrize(
    ("waiting", "stuck"),
    [
        ([waits(0, (1,)), waits(1, (2,)), waits(2, (0,)), waits(3, (0,))], [0, 1, 2, 3]),
        ([waits(0, (1,)), waits(1, (2,))], []),
        ([waits(0, (1,), offers=[1]), waits(1, (0,))], []),
        ([waits(0, (1,), alone=False), waits(1, (0,))], []),
        ([waits(0, (1, 2), pooled=True), waits(1, (0,))], []),
        ([waits(0, (1, 2), pooled=True), waits(1, (0,)), waits(2, (1,))], [0, 1, 2]),
    ],
)
def test_who_is_deadlocked(waiting, stuck):
    assert [each.rank for each in deadlocked(waiting)] == stuck
