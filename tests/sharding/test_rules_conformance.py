"""A slice of what `make conformance` runs on global tensors."""

import global_conformance
import pytest
import torch
import torch.nn.functional as F

import amonarch
from amonarch.handles.spread import Copies, Partial

OPS = global_conformance.OPS
SLICE = [
    *("addmm", "argmax", "gather", "nonzero", "softmax", "var_mean", "view", "write.column"),
    *("cross_entropy.rows.mean.True.0.1", "fewer_rows_than_ranks", "unscaled", "chalf"),
]


@pytest.mark.parametrize("name", SLICE)
def test_op_agrees_with_local_torch(mesh, name):
    outcomes = list(global_conformance.check(name, mesh))
    assert {outcome.mesh for outcome in outcomes} == {"2", "3", "2x2"}
    assert [outcome for outcome in outcomes if outcome.verdict != "agree"] == []


def test_a_gather_and_padding_that_gets_out_are_noticed(mesh, monkeypatch):
    def sum_of_parts(x):
        if type(x) is torch.Tensor or not x.sharding:
            return x.sum().detach()
        return amonarch.movement.parts.part_of(x).sum().reduce(tuple(x.sharding))

    for name, function in (("leak", sum_of_parts), ("sorted", lambda x: x.sort()[0])):
        monkeypatch.setitem(global_conformance.EXTRAS, name, (function, (torch.randn(5),)))
        monkeypatch.setitem(OPS, name, name)
    leaks = [o for o in global_conformance.check("leak", mesh, every_mesh=True) if o.padded]
    assert {outcome.verdict for outcome in leaks} == {"wrong"}
    assert all("nan" in outcome.detail for outcome in leaks)
    sorts = [o for o in global_conformance.check("sorted", mesh) if o.split]
    assert {(outcome.verdict, outcome.gathered) for outcome in sorts} == {("agree", True)}


@pytest.mark.leaves_failures
@pytest.mark.parametrize("index", [7, -1])
@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
def test_an_index_outside_a_split_vocabulary_is_reported(pair, index):
    table = amonarch.shard(torch.randn(7, 2), pair, dp=0)
    indices = amonarch.distribute(torch.tensor([1, index]), pair)
    for result in (F.embedding(indices, table), F.nll_loss(table.t(), indices)):
        with pytest.raises(amonarch.RemoteException, match="out of"):
            amonarch.fetch(result).result()


@pytest.mark.parametrize("rows", [{}, {"dp": 0}])
def test_no_rank_makes_the_gradient_of_a_whole_vocabulary(mesh, rows):
    table, words = torch.randn(7, 2, requires_grad=True), torch.tensor([6, 0, 4, 3, 6])
    split, seen = amonarch.shard(table.detach(), mesh, tp=0).requires_grad_(), []
    found = F.embedding(amonarch.shard(words, mesh, rows), split, padding_idx=4)
    found.grad_fn.register_hook(lambda grads, _: seen.append(grads[0].sharding["tp"]))
    found.exp().sum().backward()
    F.embedding(words, table, padding_idx=4).exp().sum().backward()
    assert seen == [0]
    torch.testing.assert_close(amonarch.fetch(split.grad).result(), table.grad)


def test_a_split_vocabularys_gradient_takes_indices_that_are_still_partial_sums(mesh):
    table, words = torch.randn(10, 4, requires_grad=True), torch.tensor([3, 8, 2, 9, 5])
    split = amonarch.shard(table.detach(), mesh, tp=0).requires_grad_()
    terms = global_conformance.placed(words, mesh, (Partial(), Copies.EQUAL), backwards=False)
    F.embedding(terms, split).exp().sum().backward()
    F.embedding(words, table).exp().sum().backward()
    assert terms.sharding == {"dp": "partial"}
    torch.testing.assert_close(amonarch.fetch(split.grad).result(), table.grad)


def test_what_logsigmoid_saves_of_a_transpose_can_move_to_suit_the_gradient(mesh):
    local, upstream = torch.randn(8, 4, requires_grad=True), torch.randn(4, 8)
    split = amonarch.shard(local.detach(), mesh, tp=0).requires_grad_()
    ours, theirs = (F.logsigmoid(x.t()) for x in (split, local))
    ours.backward(amonarch.shard(upstream, mesh, dp=0, tp=0))
    theirs.backward(upstream)
    torch.testing.assert_close(amonarch.fetch(split.grad).result(), local.grad)


@pytest.mark.parametrize("split", [{}, {"dp": 0}, {"dp": 1}], ids=str)
def test_batch_norm_saves_statistics_as_precise_as_its_weights(pair, split):
    """As under autocast. Rounded to bfloat16, a mean this large would be far off."""
    tensors = (torch.randn(8, 6) + 100).bfloat16(), torch.randn(6), torch.randn(8, 6).bfloat16()

    def gradient(x, weight, upstream):
        normal = F.batch_norm(x, None, None, weight.requires_grad_(), training=True)
        return torch.autograd.grad(normal, weight, upstream)

    splits = split, {}, {"dp": 0}
    found = gradient(*(amonarch.shard(x, pair, **s) for x, s in zip(tensors, splits, strict=True)))
    expected = gradient(*tensors)
    torch.testing.assert_close(amonarch.fetch(found).result(), expected, rtol=1e-3, atol=1e-3)


AT_INDICES = {
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_put": lambda x, i: x.index_put((i,), x.new_ones(2)),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
}


@pytest.mark.leaves_failures
@pytest.mark.parametrize("index", [7, -8])
@pytest.mark.parametrize("name", AT_INDICES)
@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
def test_an_index_outside_a_split_dimension_is_told_the_whole_size(pair, name, index):
    x, indices = torch.randn(7, 2), torch.tensor([1, index])
    with pytest.raises((IndexError, RuntimeError)) as local:
        AT_INDICES[name](x, indices)
    result = AT_INDICES[name](amonarch.shard(x, pair, dp=0), amonarch.shard(indices, pair))
    with pytest.raises(local.type, match=rf"{index} is out of bounds for dimension 0 with size 7"):
        amonarch.fetch(result).result()


def test_picked_rows_stay_split_and_are_written_back_where_they_lie(pair):
    def route(x, rows, weight):
        return torch.zeros_like(x).index_add_(0, rows, hidden := x[rows] @ weight), hidden

    local = torch.randn(9, 3), torch.tensor([8, 0, 5, 5]), torch.randn(3, 3)
    x, rows, weight = amonarch.shard(local[0], pair, dp=0), *amonarch.shard(local[1:], pair)
    with pair.traffic() as traffic:
        results = route(x, rows, weight)
    assert [result.sharding for result in results] == [{"dp": 0}] * 2
    moved = [(item.kind, item.nbytes) for item in traffic]
    assert moved == [("reduce_scatter", 4 * 3 * 4), ("all_gather", 2 * 3 * 4)], "only those rows"
    torch.testing.assert_close(amonarch.fetch(results).result(), route(*local))


def test_the_gradient_of_picked_log_probabilities_gathers_no_vocabulary(pair):
    logits, words = torch.randn(3, 7, requires_grad=True), torch.tensor([[6], [0], [4]])
    split = amonarch.shard(logits.detach(), pair, dp=1).requires_grad_()
    with pair.traffic() as traffic:
        split.log_softmax(1).gather(1, amonarch.shard(words, pair)).sum().backward()
    assert {item.kind for item in traffic} == {"all_reduce"}
    logits.log_softmax(1).gather(1, words).sum().backward()
    torch.testing.assert_close(amonarch.fetch(split.grad).result(), logits.grad)
