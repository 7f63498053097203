"""The ways into global tensors and out of them."""

import itertools

import pytest
import torch

import amonarch
from amonarch import UsageError, fetch, fetch_all, shard


def same(handle, expected):
    torch.testing.assert_close(fetch(handle).result(), expected)


SPLITS = [{}, {"dp": 0}, {"tp": -1}, {"dp": 1, "tp": 0}, {"dp": 0, "tp": 0}]


@pytest.mark.parametrize("shape", [(4, 8), (5, 3), (1, 1), (0, 2)])
def test_any_size_splits_and_comes_back(mesh, shape):
    for value in (torch.randn(shape), torch.randn(shape[::-1]).t(), torch.randn(shape) > 0):
        tensors = [shard(value, mesh, dims) for dims in SPLITS]
        assert all(tensor.shape == shape for tensor in tensors)
        same(tensors, [value] * len(SPLITS))
        assert tensors[3].tolist() == value.tolist()


def test_parts_come_with_no_padding(mesh):
    x = shard(torch.arange(5), mesh, dp=0, tp=0)
    assert [part.tolist() for part in fetch_all(x).result()] == [[0, 1], [2], [3, 4], []]
    assert amonarch.fetch_shard(x, tp=1).result().tolist() == [2]
    assert [p.tolist() for p in fetch_all(x.slice_mesh(dp=1)).result()] == [[3, 4], []]
    with pytest.raises(UsageError, match="only some parts"):
        fetch(x.slice_mesh(dp=1))


def test_a_remote_tensor_is_split_anew_on_any_mesh(mesh):
    value = torch.randn(5, 6)
    flat = mesh.flatten("all")
    targets = [(mesh, dims) for dims in SPLITS]
    targets += [(flat, {"all": 1}), (flat.slice(all=slice(1, 4)), {"all": 0})]
    targets += [(mesh.slice(dp=1), {"tp": 0}), (mesh.slice(dp=1, tp=0), {})]
    pairs = list(itertools.product(targets, repeat=2))
    moved = [shard(shard(value, *start), *end) for start, end in pairs]
    assert [tensor.mesh for tensor in moved] == [end[0] for _, end in pairs]
    same(moved, [value] * len(pairs))
