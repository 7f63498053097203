"""Ops that read an argument's memory on the host."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from twins import assert_matches_local, gradients

import amonarch


@pytest.mark.parametrize("indices", [torch.tensor([1, 4]), torch.tensor(3)])
@pytest.mark.parametrize("active", [True, False])
def test_tensor_split(pair, indices, active):
    def split(x, remote):
        return x.tensor_split(remote), torch.tensor_split(x, indices)

    assert_matches_local(pair, split, torch.randn(7, 2), indices, active=active)


def test_indices_that_differ_between_ranks(pair):
    with pair.activate(), pytest.raises(amonarch.RanksDisagree, match="tensor_split"):
        torch.arange(6).tensor_split(pair.rank("dp").view(1))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("given", ["list", "local", "remote"])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.needs_values("the device sorts the lengths", given="remote", ordered=False)
def test_packed_recurrent_network(one, kind, given, ordered):
    local = torch.tensor([5, 3, 2] if ordered else [2, 5, 3])

    def run(model, x, remote):
        lengths = {"list": local.tolist(), "local": local, "remote": remote}[given]
        packed = rnn.pack_padded_sequence(x, lengths, ordered, enforce_sorted=ordered)
        output, state = model(packed)
        padded, lengths = rnn.pad_packed_sequence(output, ordered, -1.0, total_length=6)
        padded.sin().sum().backward()
        return padded, lengths, state, x.grad, gradients(model)

    x = torch.randn((3, 5, 4) if ordered else (5, 3, 4), requires_grad=True)
    assert_matches_local(one, run, kind(4, 6, bidirectional=True), x, local)


@pytest.mark.parametrize("active", [True, False])
def test_sequence_helpers(one, active):
    def run(*sequences):
        packed = rnn.pack_sequence(list(sequences), enforce_sorted=False)
        return rnn.pad_sequence(list(sequences)), packed.data, rnn.unpack_sequence(packed)

    assert_matches_local(one, run, *(torch.randn(n, 2) for n in (2, 4, 3)), active=active)


def test_packing_again_during_backward(one):
    def run(x, lengths):
        def packed(x):
            return rnn.pack_padded_sequence(x, lengths).data.sin()

        return torch.autograd.grad(checkpoint(packed, x, use_reentrant=False).sum(), x)

    assert_matches_local(one, run, torch.randn(3, 2, 2, requires_grad=True), torch.tensor([3, 1]))


@pytest.mark.parametrize("given", ["tuple", "local", "remote"])
def test_ctc_loss(one, given):
    local = (torch.tensor([8, 6]), torch.tensor([3, 2]))

    def run(x, targets, *remote):
        lengths = {"tuple": ((8, 6), (3, 2)), "local": local, "remote": remote}[given]
        loss = F.ctc_loss(x.log_softmax(2), targets, *lengths)
        return loss, torch.autograd.grad(loss, x)

    x = torch.randn(8, 2, 5, requires_grad=True)
    assert_matches_local(one, run, x, torch.randint(1, 5, (2, 3)), *local)


def test_an_op_on_raw_memory_is_refused(one):
    with pytest.raises(amonarch.UsageError, match="remote function"):
        torch.fbgemm_linear_quantize_weight(amonarch.distribute(torch.randn(4, 4), one))


@pytest.mark.parametrize("active", [True, False])
def test_remote_data_for_a_local_parameter_is_refused(one, active):
    layer, remote = nn.Linear(2, 2), amonarch.distribute(torch.ones(2), one)
    with (one if active else amonarch.no_mesh).activate():
        with pytest.raises(amonarch.LocalTensor, match="distribute"):
            layer.bias.data = remote
        with pytest.raises(amonarch.LocalTensor, match="distribute"):
            layer._apply(lambda tensor: amonarch.distribute(tensor, one))
    assert layer(torch.ones(2)).shape == (2,)
