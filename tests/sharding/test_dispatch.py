"""Code on global tensors gives what it gives on one device, in values, layouts and aliasing."""

import pytest
import torch
import torch.nn.functional as F
from support import fail_on, per_rank

import amonarch
from amonarch import fetch, shard
from amonarch.movement.parts import mask_padding
from amonarch.shipping import trees

SHARDINGS = [{"dp": 0}, {"dp": 1, "tp": 0}, {"dp": 0, "tp": 0}]


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def poisoned(tensor, mesh, **dims):
    return mask_padding(shard(tensor, mesh, **dims), torch.nan)


def partial(tensor, mesh):
    """A matrix whose sum over `dp` is pending."""
    result = shard(tensor, mesh, dp=1) @ shard(torch.eye(tensor.size(1)), mesh, dp=0)
    assert result.sharding == {"dp": "partial"}
    return result


def layouts(tree):
    return [
        (
            t.shape,
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1],
            t.storage_offset(),
        )
        for t in trees.find(tree, torch.Tensor)
    ]


def assert_as_local(mesh, program, remote, local):
    expected = getattr(program, "__wrapped__", program)(local.clone())
    with mesh.activate():
        result = program(remote)
    torch.testing.assert_close(fetch(result).result(), expected)
    assert layouts(result) == layouts(expected)


def views(x):
    rows = [x[3], x[-1], x[:, 2], x[1:4], x[:, 1::2], x.t()[1], x.diagonal(), x[2, 1]]
    return x.t(), x.view(-1), x.view(3, 2, 5), x.unbind(0), x.split(4, 1), x.unfold(0, 2, 1), rows


def layouts_of_results(x):
    images = x.view(5, 2, 3, 1).expand(5, 2, 3, 2).contiguous(memory_format=torch.channels_last)
    turned = x.t() * 2
    return images, images.relu().permute(0, 2, 3, 1).view(5, -1), turned, turned.t().view(-1)


def writes_through_views(x):
    x[..., 3] = 0
    x[4] = x[0] * 2
    x[1:3].mul_(3)
    x.view(-1)[7:20:3] += 1
    x.diagonal().neg_()
    x[2][1:].t().sub_(1)
    for row in x.unbind(0)[1:3]:
        row.add_(5)
    return x


def reads_after_writes(x):
    row, flat, corner = x[3], x.view(-1), x[1:][2:, 4:]
    before = row.clone()
    x.add_(1)
    first = row + 0, flat + 0, corner + 0
    flat[20] = 7
    corner.mul_(2)
    return before, first, row, flat, corner, x


def by_strides(x):
    window = x[1:].as_strided((2, 3), (7, 2), 3)
    before = window.clone()
    window.add_(1)
    x.mul_(2)
    return before, window, x, x[2].as_strided((3,), (2,)), torch.as_strided_copy(x, (4,), (3,), 1)


def changes_of_shape(x):
    y, z, base = x.clone(), x.clone(), x.clone()
    alias = base[:]
    y.t_().unsqueeze_(1).transpose_(0, 2).squeeze_(1)
    z.resize_(2, 4)
    alias.resize_(7).zero_()
    return y, z, base


def into_others(x):
    equal, grown = torch.ones(5, 6, device=x.device), torch.empty(0, device=x.device)
    total, like = torch.zeros(6, device=x.device), torch.empty_like(x)
    wrong = torch.zeros_like(x).resize_(0)
    equal[1:].add_(x[1:])
    total += x.sum(0)
    torch.mul(x, 2, out=grown)
    torch.add(x, 1, out=wrong)
    torch.cumsum(x, 0, out=like)
    return equal, total, grown, wrong, like, torch.zeros(5, 6).copy_(x), x.copy_(equal)


def reads(x):
    positive, found = x > 0, torch.empty(0, dtype=torch.int64)
    numbers = [x.max().item(), float(x[4, 5]), bool(x.isnan().any()), torch.equal(x, x + 0)]
    torch.nonzero(positive, out=found)
    picked = x[positive], positive.nonzero().contiguous(), x.round().unique(), found.tolist()
    x[positive] = 0
    return numbers, x.tolist(), picked, x


def padding_as_index_and_divisor(x):
    index = (x.abs() * 2).long().clamp(max=4)
    table = torch.arange(10.0, device=x.device).view(5, 2)
    return table[index], F.embedding(index, table), 7 // (index + 1), x.gather(1, index)


def gradients_of_writes(x):
    leaf = x.detach().requires_grad_()
    y = leaf * 2
    y[1] = y[3].clone().sin()
    y[:, 2:4].mul_(leaf[:, :2])
    y.view(-1)[3:9].mul_(3)
    return torch.autograd.grad(y.square().sum(), leaf)[0].contiguous()


PROGRAMS = [
    *(views, layouts_of_results, writes_through_views, reads_after_writes, by_strides),
    *(changes_of_shape, into_others, reads, padding_as_index_and_divisor, gradients_of_writes),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_what_one_device_does(mesh, program):
    x = values(5, 6)
    for dims in SHARDINGS:
        assert_as_local(mesh, program, poisoned(x, mesh, **dims), x)
    assert_as_local(mesh, program, partial(x, mesh), x)


def test_sharding_names_what_is_not_equal(mesh):
    x = shard(values(5, 6), mesh, tp=1)
    assert x.sharding == {"tp": 1} and x.t().sharding == {"tp": 0}
    assert x.sum().sharding == {"tp": "partial"}
    assert mesh.rank("dp").sharding == {"dp": "own"}
    assert "shape=(5, 6)" in repr(x) and "sharding={'tp': 1}" in repr(x)


def test_ops_that_need_no_communication_have_none(mesh):
    x, w = shard(values(5, 6), mesh, dp=0), shard(values(6, 4), mesh, tp=1)
    with mesh.traffic() as traffic:
        for column in range(4):
            y = ((x @ w).relu() + 1).t().t()[:, :]
            assert x[:, column].storage_offset() == column
    assert not traffic and y.sharding == {"dp": 0, "tp": 1}


def test_a_partial_sum_is_resolved_once_for_all_its_aliases(mesh):
    x = values(5, 6)
    total = partial(x, mesh)
    row, turned = total[1], total.t()
    with mesh.traffic() as traffic:
        results = row.relu(), total.exp(), turned.sin(), total * total
    assert [entry.kind for entry in traffic] == ["all_reduce"]
    assert total.sharding == turned.sharding == {}
    torch.testing.assert_close(fetch(results).result(), (x[1].relu(), x.exp(), x.t().sin(), x * x))


def test_a_partial_sum_is_resolved_before_it_is_scaled_by_infinity(mesh):
    x = values(5, 6)
    for factor in (2.0, 2.0, 3.0, torch.inf):
        torch.testing.assert_close(fetch(partial(x, mesh) * factor).result(), x * factor)


def test_an_own_handle_does_not_mix(mesh):
    x = shard(values(4, 6), mesh, dp=0)
    for own in (mesh.rank("dp"), mesh.rank("tp")):
        for mix in (torch.add, torch.Tensor.add_, lambda x, own: x[3].add_(own)):
            with pytest.raises(amonarch.UsageError, match="assemble"):
                mix(x, own)
    torch.testing.assert_close(fetch(x).result(), values(4, 6))


def test_a_write_that_could_not_be_carried_back_is_refused(mesh):
    x = shard(values(5, 6), mesh, dp=0)
    with pytest.raises(amonarch.UsageError, match="view across the split"):
        torch._foreach_add_([x[0], x[3]], 1)
    with pytest.raises(amonarch.UsageError, match="view across the split"):
        amonarch.Stream("side").borrow(x[3], mutable=True)
    torch.testing.assert_close(fetch(x).result(), values(5, 6))


def test_parts_draw_independently_and_copies_alike(mesh):
    x = shard(torch.ones(4, 64), mesh, dp=0)
    with mesh.vary_rng("tp"):
        drawn = F.dropout(x, 0.5), torch.rand_like(x), x.clone().normal_(), torch.bernoulli(x / 2)
    for tensor in drawn:
        first, copy, second, _ = amonarch.fetch_all(tensor).result()
        assert torch.equal(first, copy) and not torch.equal(first, second)


def test_a_gathered_view_frees_its_copy(mesh, live_tensors):
    x = shard(values(5, 6), mesh, dp=0)
    x[3].add_(1)
    x.view(-1)[4:].add_(1)
    del x
    assert live_tensors() == [0] * 4


def test_a_failure_follows_a_global_tensor(pair):
    x = amonarch.assemble(fail_on(2, per_rank(pair, values(2, 3, 4))), dp=0)
    for result in (x + 1, x.sum().exp(), x[0], x.cumsum(0)):
        with pytest.raises(amonarch.RemoteException):
            fetch(result).result()


def test_a_borrowed_global_tensor_is_one_on_the_other_stream(mesh):
    x, side = values(5, 6), amonarch.Stream("side")
    for remote in (shard(x, mesh, dp=0)[:, 1:], partial(x, mesh)[:, 1:]):
        lent, borrow = side.borrow(remote, mutable=True)
        with borrow, side.activate():
            assert layouts(lent) == layouts(remote)
            lent.exp_()
            lent[3] = 0
        torch.testing.assert_close(
            fetch(remote).result(), x[:, 1:].exp().index_fill(0, torch.tensor(3), 0)
        )


def test_a_block_that_is_rolled_back_leaves_sums_pending_and_views_stale(mesh):
    x = values(5, 6)
    total, split = partial(x, mesh), shard(x, mesh, dp=0)
    row = split[3]
    split.add_(1)
    with pytest.raises(ZeroDivisionError), amonarch.coalescing():
        total.relu(), row.relu(), 1 / 0
    assert total.sharding == {"dp": "partial"}
    with amonarch.coalescing():
        results = total.relu(), row + 0
    torch.testing.assert_close(fetch(results).result(), (x.relu(), x[3] + 1))


@pytest.mark.parametrize("program", [views, writes_through_views, reads_after_writes, into_others])
def test_a_program_is_replayed(mesh, program):
    compiled = amonarch.compile(program)
    for step in range(3):
        x = values(5, 6) + step
        assert_as_local(mesh, compiled, poisoned(x, mesh, dp=0), x)
        assert_as_local(mesh, compiled, partial(x, mesh), x)


def test_views_that_cross_a_recording_stay_true_or_are_refused(mesh):
    x = shard(values(5, 6), mesh, dp=0)
    row = x[3]
    doubled, taken = amonarch.compile(lambda: row * 2), amonarch.compile(lambda: x[3])
    for step in (1, 2, 3):
        x.add_(1)
        torch.testing.assert_close(fetch(doubled()).result(), (values(5, 6)[3] + step) * 2)
    for mistake in (
        amonarch.compile(lambda: row.add_(1)),
        amonarch.compile(lambda: (x.add_(1), row + 0)),
        lambda: taken().add_(1),
    ):
        with pytest.raises(amonarch.UsageError, match="view across the split"):
            mistake()
    torch.testing.assert_close(fetch(x).result(), values(5, 6) + 3)
    returned = taken()
    x.zero_()
    with pytest.raises(amonarch.UsageError, match="returned by a compiled function"):
        returned + 1
