"""A layout's ranks, against the same slices of a numpy array."""

import pickle
import random

import numpy
import pytest

from amonarch.protocol.geometry import Layout
from amonarch.protocol.strides import StridedRanks


def sliced_at_random(rng, layout, grid):
    def choice(size):
        low = rng.randrange(size)
        forwards = slice(low, rng.randint(low + 1, size), rng.choice([1, 1, 2, 3]))
        return rng.choice([low, forwards, slice(None), slice(None, None, -1), slice(low, size)])

    chosen = dict(zip(layout.names, map(choice, layout.sizes), strict=True))
    return layout.slice(chosen), grid[(*chosen.values(), ...)]


def regrouped_at_random(rng, layout, grid):
    outer = rng.choice([size for size in range(1, grid.size + 1) if grid.size % size == 0])
    return layout.flatten("all").split({"all": "xy"}, {"x": outer}), grid.reshape(outer, -1)


def test_any_slices_have_the_right_ranks_and_one_form_for_each_sequence():
    rng, forms = random.Random(0), {}
    for _ in range(600):
        layout, grid = Layout.of({"a": 3, "b": 4, "c": 5}), numpy.arange(60).reshape(3, 4, 5)
        for _ in range(3):
            layout, grid = sliced_at_random(rng, layout, grid)
            ranks, expected = layout.ranks, grid.flatten().tolist()
            assert list(ranks) == [ranks[at] for at in range(-len(ranks), 0)] == expected
            assert list(ranks[1:]) == expected[1:]
            assert [rank for rank in range(-9, 70) if rank in ranks] == sorted(expected)
            assert list(map(ranks.index, expected)) == list(range(len(expected)))
            again = pickle.loads(pickle.dumps(ranks))
            assert {forms.setdefault(tuple(expected), ranks)} == {again}
            layout, grid = regrouped_at_random(rng, layout, grid)
    assert set(map(type, forms.values())) == {range, StridedRanks, tuple}


def test_a_slice_of_a_huge_mesh_lists_no_ranks():
    whole = Layout.of({"pp": 10**4, "dp": 10**6, "tp": 8})
    part = whole.slice({"dp": slice(1, None, 3), "tp": slice(4)}).rename({"pp": "stage"})
    assert len(pickle.dumps(part)) < 250
    coords = {"stage": 9000, "dp": 70000, "tp": 3}
    rank = whole.rank_at({"pp": 9000, "dp": 210001, "tp": 3})
    assert (part.rank_at(coords), part.coords(rank)) == (rank, coords)
    assert rank + 1 not in part.ranks
    with pytest.raises(ValueError, match="is not in"):
        part.coords(rank + 1)
