"""A controller with a GPU of its own learns shapes without it, and agrees with local CUDA torch."""

import copy

import conformance
import pytest
import rig
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

import amonarch
from amonarch import distribute, inspect

aten = torch.ops.aten
OPS = {conformance.name_of(op): op for op in conformance.op_db}
DELICATE = [
    *("torch.ops.aten._efficient_attention_forward", "torch.ops.aten._flash_attention_forward"),
    *("nn.functional.scaled_dot_product_attention", "nn.functional.multi_head_attention_forward"),
    *("nn.functional.ctc_loss", "nn.functional.conv2d", "nn.functional.batch_norm", "fft.rfft"),
    *("nn.functional.embedding_bag", "linalg.svd", "nonzero", "special.i0e", "matmul", "unique"),
]


@pytest.mark.parametrize("name", sorted({*DELICATE, *list(OPS)[::12]}))
def test_an_ops_forward_and_backward_passes_run(one, name):
    passes, limit = ["forward", "backward"], 3 if name in DELICATE else 1
    outcomes = list(conformance.check(OPS[name], one, ["float32", "bfloat16"], passes, limit))
    if not outcomes and name not in DELICATE:
        pytest.skip("torch runs none of its samples where kernels compute nothing")
    assert outcomes and [outcome for outcome in outcomes if outcome.verdict == "wrong"] == []


@pytest.fixture
def no_local_launch():
    before = rig.counts()[0]
    yield
    assert (rig.counts()[0] - before).launches == 0


def described(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


@pytest.mark.parametrize("biased", [False, True])
def test_the_backward_pass_of_efficient_attention_is_predicted(one, no_local_launch, biased):
    @amonarch.compile  # which refuses an op whose results only the workers can tell
    def gradients():
        query, bias = leaves
        mixed = aten._efficient_attention_forward(
            query, query, query, bias, None, None, None, None, 0.5, 0, True, scale=1.0
        )[0]
        return torch.autograd.grad(mixed.sum(), [query, bias] if biased else [query])

    query, bias = torch.ones(4, 8, 4, 16), torch.ones(4, 4, 8, 8)
    leaves = distribute([query.requires_grad_(), bias.requires_grad_() if biased else None], one)
    assert described(inspect(gradients())) == described([query, bias][: 1 + biased])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, r"cannot be multiplied \(2x3 and 2x3\)"),
        (lambda x: x + x.t(), r"size of tensor a \(3\) must match"),
        (lambda x: x + x.cpu(), r"cuda:0.*cpu|cpu.*cuda:0"),
        (lambda x: x.new_empty([-1], device="cuda"), "negative dimension"),
    ],
)
def test_a_mistake_is_raised_at_the_call_without_the_gpu(one, no_local_launch, call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call(distribute(torch.ones(2, 3), one))
    assert not isinstance(caught.value, amonarch.RemoteException)


def test_the_workers_judge_a_call_that_only_a_gpu_has_a_kernel_for(one, no_local_launch):
    flat = distribute(torch.ones(8, dtype=torch.bfloat16), one)
    with pytest.raises(amonarch.RemoteException):
        aten._scaled_dot_product_efficient_attention(flat, flat, flat, None, False)


@pytest.mark.parametrize("lengths", ["list", "local", "host", "device"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ctc_loss_takes_its_lengths_from_anywhere(one, no_local_launch, lengths, reduction):
    given = {
        "list": list,
        "local": torch.tensor,
        "host": lambda values: distribute(torch.tensor(values), one).cpu(),
        "device": lambda values: distribute(torch.tensor(values), one),
    }[lengths]
    local = torch.zeros(5, 2, 4, requires_grad=True), torch.ones(2, 2).long()
    scores, targets = distribute(copy.deepcopy(local), one)
    loss = F.ctc_loss(scores, targets, given([5, 5]), given([2, 2]), reduction=reduction)
    loss.sum().backward()
    expected = F.ctc_loss(*local, [5, 5], [2, 2], reduction=reduction), local[0]
    assert loss.is_cuda and described(inspect([loss, scores.grad])) == described(expected)


class Attending(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.project, self.backend = nn.Linear(8, 64, dtype=torch.bfloat16), backend

    def forward(self, x):
        query = self.project(x.bfloat16())[None]
        with sdpa_kernel(self.backend):
            return F.scaled_dot_product_attention(query, query, query, dropout_p=0.125)


class Packed(nn.GRU):
    def forward(self, x):
        return super().forward(pack_padded_sequence(x, [3, 2, 2, 1]))[1]


MODULES = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)),
    "lstm": lambda: nn.LSTM(8, 6, 2, dropout=0.5, bidirectional=True, proj_size=3),
    "rnn": lambda: nn.RNN(8, 6),
    "packed": lambda: Packed(8, 6),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16),
    **{
        name: lambda name=name: Attending(getattr(SDPBackend, f"{name.upper()}_ATTENTION"))
        for name in ("flash", "efficient", "cudnn")
    },
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_with_no_launch_on_the_controller(one, name):
    def step(module, x):
        results = conformance.tensors_in(module(x))
        results[0].sum().backward()
        return [tensor.detach() for tensor in (*results, *(p.grad for p in module.parameters()))]

    module, x = MODULES[name](), torch.ones(3, 4, 8)
    expected = step(copy.deepcopy(module).cuda(), x.cuda())
    before = rig.counts()[0]
    module, x = distribute((module, x), one)
    with one.activate():
        assert described(inspect(step(module, x))) == described(expected)
    assert (rig.counts()[0] - before).launches == 0


def test_a_recurrent_layer_can_be_made_on_the_mesh(one):
    with one.activate():
        layer = nn.LSTM(4, 4, device="cuda").bfloat16()
        layer.flatten_parameters()
        assert inspect(layer(torch.ones(2, 4, device="cuda").bfloat16())[0]).shape == (2, 4)


def test_the_margin_loss_of_one_row_is_a_scalar(one):
    scores, target = distribute([torch.ones(4), torch.tensor([0, 2, -1, 0])], one)
    assert inspect(F.multilabel_margin_loss(scores, target, reduction="none")).shape == ()


def test_a_compiled_step_may_make_a_fused_optimizers_state(one):
    weight = amonarch.distribute(torch.ones(4), one).requires_grad_()
    optimizer = torch.optim.AdamW([weight], fused=True)

    @amonarch.compile
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    for _ in range(4):
        step()
    amonarch.ready(optimizer.state[weight]).result()
    assert "1 recording" in repr(step)


@pytest.mark.parametrize("view", [torch.conj, lambda x: torch._neg_view(x)], ids=["conj", "neg"])
def test_a_copy_that_does_not_block_keeps_a_views_sign(one, view):
    for start in range(4):  # later calls of an op take a shorter path
        local = (torch.arange(4.0) + start) * (1 + 2j)
        x = distribute(local, one)
        pinned = x.to("cpu", non_blocking=True).zero_()
        with rig.lag(one, 0.05):
            assert inspect(pinned.copy_(view(x), non_blocking=True)).equal(view(local))


def test_a_host_tensor_beside_one_on_the_gpu_is_refused_with_the_remedy(one):
    x, refusal = distribute(torch.ones(3), one), r"on the same device.*device=mesh\.device"
    with one.activate(), pytest.raises(RuntimeError, match=refusal):
        x + torch.arange(3)
