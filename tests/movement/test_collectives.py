import dataclasses
import functools

import pytest
import torch
from support import Gate, assert_same, per_rank

import amonarch
from amonarch import Stream, fetch_all

FOLDS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
LAYOUTS = {
    "contiguous": lambda t: t[:2].clone(),
    "transposed": lambda t: t.t()[:2],
    "stepped": lambda t: t[1::2, ::2],
    "expanded": lambda t: t[1].expand(2, 4),
    "empty": lambda t: t[:2, :0],
}
GROUPS = {"dp": [[0, 2], [1, 3]], "tp": [[0, 1], [2, 3]], (): [[0, 1, 2, 3]]}


def values(dtype=torch.int64):
    return [(torch.randperm(16).view(4, 4) % 5 + rank).to(dtype) for rank in range(4)]


def expected(locals_, dims, reduction, scatter=False):
    results = {}
    for group in GROUPS[dims]:
        for index, rank in enumerate(group):
            parts = [locals_[member][index] if scatter else locals_[member] for member in group]
            if reduction == "stack":
                results[rank] = torch.stack(parts)
            elif reduction == "avg":
                results[rank] = sum(parts) / len(parts)
            else:
                results[rank] = functools.reduce(FOLDS[reduction], parts)
    return [results[rank] for rank in range(4)]


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "avg", "stack"])
def test_every_form_on_every_layout(mesh, reduction, scatter):
    locals_ = values()
    x = per_rank(mesh, locals_)
    for dims in ["dp", "tp"] + [()] * (not scatter and reduction != "stack"):
        for view in LAYOUTS.values():
            actual = fetch_all(view(x).reduce(dims, reduction, scatter)).result()
            assert_same(actual, expected(list(map(view, locals_)), dims, reduction, scatter))


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32),
        *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
        *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_every_dtype(mesh, dtype):
    locals_ = values(dtype)
    x = per_rank(mesh, locals_)
    wide = [value.to(torch.complex128 if dtype.is_complex else torch.float64) for value in locals_]
    inexact = dtype.is_floating_point or dtype.is_complex
    for reduction in ["sum", "avg", "stack"] + ["max"] * (not dtype.is_complex):
        kind = torch.float32 if reduction == "avg" and not inexact else dtype
        actual = fetch_all(x.reduce("tp", reduction)).result()
        for ours, theirs in zip(actual, expected(wide, "tp", reduction), strict=True):
            assert ours.dtype == kind
            assert_same(ours.view(torch.uint8), theirs.to(kind).view(torch.uint8))
    moved = fetch_all(x.slice_mesh(dp=1).to_mesh(mesh)).result()
    assert_same(moved[1].view(torch.uint8), locals_[3].view(torch.uint8))


def test_conjugate_views_and_nan(pair):
    locals_ = [torch.tensor([1 + 2j, 3 - 1j]), torch.tensor([2j, 1])]
    assert_same(amonarch.inspect(per_rank(pair, locals_).conj().reduce("dp")), sum(locals_).conj())
    with_nan = per_rank(pair, [torch.tensor([1.0, torch.nan]), torch.tensor([torch.nan, 2.0])])
    assert amonarch.inspect(with_nan.reduce("dp", "max")).isnan().all()


def test_in_place_and_out_write_through_views(mesh):
    locals_ = values(torch.float32)
    x = per_rank(mesh, locals_)
    out = torch.zeros_like(x)
    column = x.t()[1]
    assert column.reduce("dp", "max", out=out[:, 3]).mesh == mesh
    assert column.reduce_("dp") is column
    maxima = expected([value[:, 1] for value in locals_], "dp", "max")
    sums = expected([value[:, 1] for value in locals_], "dp", "sum")
    assert_same(fetch_all(out[:, 3]).result(), maxima)
    for value, total in zip(locals_, sums, strict=True):
        value[:, 1] = total
    assert_same(fetch_all(x).result(), locals_)


def test_a_pytree_shares_one_command_and_may_mix_dtypes_and_meshes(mesh, pair):
    whole, real = values(), values(torch.float32)
    tree = {"a": [per_rank(mesh, whole), None], "b": per_rank(mesh, real), "c": pair.rank("dp")}
    reduced = amonarch.reduce(tree, "dp")
    assert reduced["a"][1] is None and amonarch.inspect(reduced["c"]) == 1
    assert_same(fetch_all(reduced["a"][0]).result(), expected(whole, "dp", "sum"))
    many = [tree["b"] + i for i in range(50)]
    before = amonarch.ready(many).result() and mesh.status().result()[0].first_uncompleted_ident
    assert amonarch.reduce_(many, "tp") is many
    last = fetch_all(many[-1]).result()
    assert mesh.status().result()[0].first_uncompleted_ident["main"] == before["main"] + 2
    assert_same(last, expected([value + 49 for value in real], "tp", "sum"))


def test_tensors_that_overlap_across_buckets_are_reduced_once(pair):
    with pair.activate():
        x = torch.ones(9 << 20)
    amonarch.reduce_([x, x, x[:4]], "dp")
    assert amonarch.inspect((x.min(), x.max())) == (2, 2)


def test_a_group_of_one(mesh):
    x = per_rank(part := mesh.slice(dp=slice(1, 2)), values()[:2])
    assert x.mesh == part
    assert_same(fetch_all(x.reduce("dp")).result(), fetch_all(x).result())


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda x: x.reduce("pp"), ValueError, "unknown dimension"),
        (lambda x: x.reduce("dp", "mean"), ValueError, "unknown reduction.*avg"),
        (lambda x: x.reduce("dp", scatter=True), ValueError, "first dimension"),
        (lambda x: x.reduce((), "stack"), ValueError, "one dimension"),
        (lambda x: x.reduce_("dp", "stack"), ValueError, "does not fit"),
        (lambda x: x.reduce("dp", "band"), TypeError, "not defined"),
        (lambda x: x.reduce("dp", "max", grad="identity"), ValueError, "plain sum"),
        (lambda x: x[0].expand(2, 4).reduce_("dp"), RuntimeError, "single memory location"),
        (lambda x: amonarch.reduce([x, torch.ones(1)], "dp"), amonarch.LocalTensor, "leaf 1"),
        (lambda x: amonarch.reduce_(iter([x]), "dp"), TypeError, "pass a list"),
        (lambda x: x.to_mesh(x.mesh.slice(dp=0)), ValueError, "slice_mesh"),
        (lambda x: x.to_mesh(x.mesh.slice(dp=slice(1))), ValueError, "size 2 here and 1"),
        (lambda x: x.slice_mesh(dp=5), IndexError, "out of range"),
    ],
)
def test_misuse_is_refused(mesh, misuse, error, text):
    with pytest.raises(error, match=text):
        misuse(per_rank(mesh, values(torch.float32)))


@pytest.mark.parametrize("view", LAYOUTS.values(), ids=LAYOUTS)
def test_to_mesh_matches_names_and_broadcasts(mesh, view):
    locals_ = values()
    x = view(per_rank(mesh, locals_))
    swapped = mesh.rename(dp="tp", tp="dp")
    for moved, sources in [
        (x.slice_mesh(dp=0).to_mesh(mesh.slice(dp=1)), [0, 1]),
        (x.slice_mesh(tp=1).to_mesh(mesh), [1, 1, 3, 3]),
        (x.slice_mesh(dp=1, tp=0).to_mesh(mesh.flatten("all")), [2, 2, 2, 2]),
        (x.slice_mesh(dp=1).slice_mesh(tp=1).to_mesh(mesh.slice(dp=0, tp=0)), [3]),
        (x.to_mesh(swapped), [0, 2, 1, 3]),
        (x.to_mesh(mesh, Stream("other")), [0, 1, 2, 3]),
    ]:
        assert_same(fetch_all(moved).result(), [view(locals_[rank]) for rank in sources])


def test_to_mesh_copies_pytrees(mesh, one):
    x = mesh.rank(("dp", "tp"))
    moved = amonarch.slice_mesh({"x": x, "more": [x * 1.5, "text"]}, dp=1, tp=1).to_mesh(one)
    copy = amonarch.to_mesh([x], mesh)[0]
    x.zero_()
    assert amonarch.inspect(moved) == {"x": 3, "more": [4.5, "text"]} and moved["x"].mesh == one
    assert fetch_all(copy).result() == [0, 1, 2, 3]


async def test_a_sender_does_not_wait_for_its_receiver(mesh, tmp_path):
    left, right = mesh.slice(dp=0), mesh.slice(dp=1)
    with Gate(tmp_path) as gate:
        gate.hold(right.rank("tp"))
        x = left.rank("tp")
        moved = x.to_mesh(right)
        assert await fetch_all(x + 1) == [1, 2]
    assert await fetch_all(moved) == [0, 1]


def test_handles_are_found_in_any_container(pair):
    @dataclasses.dataclass
    class Holder:
        value: torch.Tensor

    held = {"rank": pair.rank("dp")}
    amonarch.reduce_(held.values(), "dp")
    assert amonarch.inspect([amonarch.reduce(Holder(held["rank"]), "dp")]) == [Holder(2)]
    model = amonarch.distribute(torch.nn.Linear(1, 1), pair)
    assert type(amonarch.inspect(model).weight) is torch.nn.Parameter
    with pytest.raises(TypeError, match="pass a list"):
        amonarch.ready(model.parameters())


async def test_each_place_in_a_container_gets_its_own_result_and_ties_stay(pair):
    x = amonarch.distribute(torch.ones(2), pair)
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    net[1].weight = net[0].weight
    amonarch.distribute(net, pair)
    row = [x]
    for move, value in (
        (lambda tree: amonarch.reduce(tree, ()), 2),
        (lambda tree: amonarch.to_mesh(tree, pair), 1),
        (amonarch.inspect, 1),
    ):
        a, b, (c,), (d,), copy = move([x, x, row, row, net])
        assert copy[0].weight is copy[1].weight
        a.zero_(), c.zero_()
        assert [t.tolist() for t in (a, b, c, d)] == [[0, 0], [value] * 2] * 2
    amonarch.reduce_([x, row], ())
    assert x.tolist() == [2, 2]
