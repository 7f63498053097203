"""A slice of what `make conformance` runs: each op that needs care, and a spread of the others."""

import conformance
import pytest
import torch

OPS = {conformance.name_of(op): op for op in conformance.op_db}
DELICATE = [
    *("add", "arange", "as_strided", "linalg.matrix_rank", "masked_select", "matmul", "nonzero"),
    *("resize_", "t", "tensor_split", "unique", "view_as_real", "__getitem__", "__rsub__"),
    *("nn.functional.batch_norm", "nn.functional.ctc_loss", "nn.functional.dropout"),
    "nn.functional.embedding_bag",
]


@pytest.mark.parametrize("name", sorted({*DELICATE, *list(OPS)[::40]} - {"to_sparse"}))
def test_op_agrees_with_local_torch(one, name):
    outcomes = list(conformance.check(OPS[name], one, limit=2 if name in DELICATE else 1))
    if not outcomes:
        pytest.skip("torch cannot run this op on the CPU")
    assert [outcome for outcome in outcomes if outcome.verdict != "agree"] == []


def test_a_sparse_result_counts_as_refused(one):
    outcomes = conformance.check(OPS["to_sparse"], one, ["float32"], ["forward"])
    assert {outcome.verdict for outcome in outcomes} == {"refused"}


def test_a_wrong_value_is_noticed(one, monkeypatch):
    monkeypatch.setattr(OPS["neg"], "op", lambda x: -x if type(x) is torch.Tensor else x.clone())
    outcomes = conformance.check(OPS["neg"], one, ["float32"], ["forward"])
    assert {outcome.verdict for outcome in outcomes} == {"wrong"}
