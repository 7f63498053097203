"""What is computed around NCCL and in CUDA graphs. It runs on the CPU, where values are real."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same

from amonarch.protocol.commands import Reduce
from amonarch.protocol.metadata import Meta
from amonarch.worker.nccl import reductions
from amonarch.worker.replay import scalars

SIZE = 4
FOLDS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul}
FOLDS |= {"MIN": torch.fmin, "MAX": torch.fmax}
LOCAL = {"sum": torch.sum, "avg": torch.mean, "prod": torch.prod}
LOCAL |= {"min": torch.amin, "max": torch.amax}


class ThreadedNccl:
    """Like NCCL, it rounds after each term, divides before it averages, and ignores NaNs."""

    size, together = SIZE, contextlib.nullcontext

    def __init__(self, index, posted, barrier):
        self.index, self._posted, self._barrier = index, posted, barrier

    def _total(self, flat, op):
        self._posted[self.index] = flat / SIZE if op.name == "AVG" else flat.clone()
        self._barrier.wait()
        total = functools.reduce(FOLDS[op.name], self._posted)
        self._barrier.wait()
        return total

    def all_reduce(self, flat, op):
        flat.copy_(self._total(flat, op))

    def reduce_scatter(self, out, flat, op):
        out.copy_(self._total(flat, op).view(SIZE, -1)[self.index])


def reduced(tensors_by_rank, reduction, scatter):
    posted, barrier = [None] * SIZE, threading.Barrier(SIZE, timeout=60)
    metas = tuple(map(Meta.of, tensors_by_rank[0]))
    command = Reduce((), (), metas, None, (), reduction, scatter)

    def run(index):
        nccl = ThreadedNccl(index, posted, barrier)
        return reductions.enqueue(nccl, command, tensors_by_rank[index], ())

    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(run, range(SIZE)))


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", LOCAL)
def test_float16_stays_in_range_and_keeps_its_nans(monkeypatch, reduction, scatter):
    monkeypatch.setattr(reductions, "PIECE_BYTES", 32)
    columns = [[40000] * 4, [60000, 60000, -60000, -59000], [6e-8] * 4, [512, 512, 2**-9, 2**-9]]
    columns += [[2048, 1, 1, 1], [1, torch.nan, 2, 3], [0, 0, 0, 0]]
    rows = torch.tensor(columns).T.repeat(1, SIZE).view(SIZE, SIZE, -1).half()
    results = reduced([[row[:, :1], row] for row in rows], reduction, scatter)
    expected = LOCAL[reduction](rows.float(), 0).half()
    for index, (first, whole) in enumerate(results):
        part = expected[index] if scatter else expected
        torch.testing.assert_close(
            [first, whole], [part[..., :1], part], rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("name, count", [("_foreach_div_", 1), ("_foreach_addcdiv_", 3)])
def test_a_list_of_rates_in_tensors_does_what_the_numbers_do(name, count):
    generator, rates = torch.Generator().manual_seed(0), [0.3, -2.0]
    lists = [[torch.randn(shape, generator=generator) for shape in [(), 3]] for _ in range(count)]
    expected = [each.clone() for each in lists[0]]
    getattr(torch, name)(expected, *lists[1:], rates)
    scalars._FORMS[f"aten.{name}.ScalarList"][1](*lists, [*torch.tensor(rates)])
    assert_same(lists[0], expected)
