"""Every spread to every other. The parts are made here, by hand, with NaN as padding."""

import itertools

import pytest
import torch

import amonarch
from amonarch.handles.handle import spread_of
from amonarch.handles.spread import Copies, Partial, Split, part_region, part_shape, unfolded
from amonarch.movement.hops import HopKind, next_hop
from amonarch.movement.parts import mask_padding, part_of, part_offset, whole_of
from amonarch.movement.redistribution import redistribute

EQUAL = Copies.EQUAL
PLAIN = [EQUAL, Split(0), Split(1), Partial()]
FOLDED = Split(1, None, (2, 3), 1)
ODD = [(Split(0, 4), EQUAL), (Split(0, 4), Split(0)), (Split(0), FOLDED), (FOLDED, Partial())]
ODD += [(FOLDED, Split(1, None, (2, 3), 0)), (Partial("max"), Split(1))]


def parts_of(value, spread, sizes, padding=torch.nan):
    shape, plain = unfolded(value.shape, spread)
    for coords in itertools.product(*map(range, sizes)):
        part = torch.full(part_shape(shape, plain, sizes), padding)
        region = part_region(shape, plain, sizes, coords)
        held = value.reshape(shape)[tuple(slice(r.start, r.stop) for r in region)]
        part[tuple(slice(len(r)) for r in region)] = held
        for relation, size, at in zip(spread, sizes, coords, strict=True):
            if relation == Partial():
                part = part * (size if at == 0 else -1)
            elif relation == Partial("max"):
                part = part - at
        yield part.reshape(part_shape(value.shape, spread, sizes))


def made(mesh, value, spread):
    sizes = [*mesh.sizes.values()]
    stack = torch.stack([*parts_of(value, spread, sizes)])
    rows = stack.view(*sizes, *stack.shape[1:])
    own = amonarch.distribute(rows, mesh, {name: at for at, name in enumerate(mesh.names)})
    return whole_of(own[(0,) * len(sizes)], spread, value.shape)


def check(mesh, value, pairs):
    moved = redistribute([made(mesh, value, a) for a, _ in pairs], [b for _, b in pairs])
    assert [spread_of(handle) for handle in moved] == [b for _, b in pairs]
    for pair, whole in zip(pairs, amonarch.fetch(moved).result(), strict=True):
        assert torch.equal(whole, value), pair
    plain = [(h, b) for h, (_, b) in zip(moved, pairs, strict=True) if Partial() not in b]
    plain = [(h, b) for h, b in plain if Partial("max") not in b]
    held = amonarch.fetch_all([part_of(mask_padding(h, -1.0)) for h, _ in plain]).result()
    for at, (_, spread) in enumerate(plain):
        expected = parts_of(value, spread, [*mesh.sizes.values()], -1.0)
        assert all(map(torch.equal, (row[at] for row in held), expected)), spread


@pytest.mark.parametrize("shape", [(4, 8), (5, 3), (1, 0)])
def test_any_spread_becomes_any_other(mesh, shape):
    spreads = [*itertools.product(PLAIN, repeat=2)]
    check(mesh, torch.randint(99, shape).float(), [*itertools.product(spreads, repeat=2)])


def test_the_splits_that_views_leave(mesh):
    others = [*ODD, (EQUAL, EQUAL), (Split(1), Split(0)), (Partial(), Partial())]
    pairs = [pair for a in ODD for b in others for pair in ((a, b), (b, a))]
    check(mesh, torch.randint(99, (5, 6)).float(), pairs)


def test_three_ranks_and_one(mesh):
    for count in (3, 1):
        few = mesh.flatten("all").slice(all=slice(count))
        pairs = [((a,), (b,)) for a in PLAIN for b in PLAIN]
        check(few, torch.randint(99, (4, 2, 3)).float(), pairs)


def test_every_way_ends_and_no_collective_is_wasted():
    for start, target in itertools.product(itertools.product(PLAIN, repeat=3), repeat=2):
        spread, ways = start, []
        while hop := next_hop(spread, target):
            spread = hop.applied(spread, target)
            ways.append(hop.way)
        assert spread == target
        assert sum(way not in (HopKind.SLICE, HopKind.DILUTE) for way in ways) <= 3 - start.count(
            EQUAL
        )


def test_tensors_share_a_command(pair):
    value = torch.arange(12.0).view(4, 3)
    starts, targets = [Split(0), Partial(), Partial(), Split(0)], [EQUAL, EQUAL, Split(1), Split(1)]
    handles = [made(pair, value, (start,)) for start in starts * 3]
    with pair.traffic() as traffic:
        redistribute(handles, [(target,) for target in targets * 3])
    kinds = ["all_gather", "all_reduce", "reduce_scatter", "all_to_all"]
    assert [item.kind for item in traffic] == kinds


def test_where_a_part_begins(mesh):
    handle = made(mesh, torch.zeros(5, 2), (Split(0), Split(0)))
    assert [n.item() for n in amonarch.fetch_all(part_offset(handle, 0)).result()] == [0, 2, 3, 5]
