"""The rules alone: whole training steps with every rank in this process, and CUDA's own kernels."""

import copy
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from strategies_in_process import Ranks
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amonarch
from amonarch.handles.spread import Copies, Partial, Split, part_shape
from amonarch.protocol.metadata import Meta
from amonarch.sharding.rules import precedents
from amonarch.sharding.rules.choice import choose
from amonarch.sharding.rules.strategies import Operand
from amonarch.sharding.rules.table import RULES

aten = torch.ops.aten
EQUAL = Copies.EQUAL
#: The dimension that tensor parallelism splits, by the end of a parameter's name.
MEGATRON = {"table.weight": 0, "query.weight": 0, "query.bias": 0, "shared.weight": 0}
MEGATRON |= {"mix.weight": 1, "up.weight": 0, "up.bias": 0, "down.weight": 1}


class Transformer(nn.Module):
    def __init__(self, fused, head=8, dropout=0.0):
        super().__init__()
        self.fused, self.head, self.dropout, width = fused, head, dropout, 4 * head
        self.table, self.positions = nn.Embedding(13, width), nn.Parameter(torch.randn(9, width))
        self.first, self.second = nn.LayerNorm(width), nn.RMSNorm(width)
        self.query, self.shared = nn.Linear(width, width), nn.Linear(width, width // 2, bias=False)
        self.mix = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 11), nn.Linear(11, width)
        self.register_buffer("weights", torch.rand(13))

    def attend(self, x, mask):
        query, shared = (
            linear(x).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for linear in (self.query, self.shared)
        )
        if self.fused == "grouped":
            return F.scaled_dot_product_attention(
                query, shared, shared, None, self.dropout, is_causal=True, enable_gqa=True
            )
        shared = shared.repeat_interleave(2, 1)
        if self.fused:
            return F.scaled_dot_product_attention(query, shared, shared, mask, self.dropout)
        return (query @ shared.mT).masked_fill(~mask, -1e9).softmax(-1) @ shared

    def forward(self, tokens, targets):
        x = F.dropout(self.table(tokens) + self.positions[: tokens.shape[1]], self.dropout)
        mask = (tokens >= tokens[:, :1])[:, None, None].expand(-1, 1, tokens.shape[1], -1)
        x = x + self.mix(self.attend(self.first(x), mask).transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.second(x))))
        logits = F.linear(x, self.table.weight).flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), self.weights, label_smoothing=0.1)


class Convolutional(nn.Sequential):
    def __init__(self):
        block = nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.GroupNorm(2, 4), nn.AvgPool2d(2)
        stem = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        super().__init__(*stem, *block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, images, targets):
        return F.cross_entropy(super().forward(images), targets)


def tokens(rows):
    targets = torch.randint(13, (rows, 3))
    targets[0, 0] = -100
    return torch.randint(13, (rows, 3)), targets


def split_of(name):
    return next((dim for end, dim in MEGATRON.items() if name.endswith(end)), None)


def step_in_process(ranks, model, batch):
    """Rows are split along the first mesh dimension, and the model along a second."""
    reference, rest = copy.deepcopy(model), ranks.equal[1:]
    expected = reference(*batch)
    expected.backward()
    state = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        dim = split_of(name) if rest else None
        state[name] = ranks.spread(tensor, ranks.equal if dim is None else (EQUAL, Split(dim)))
        state[name].parameter = state[name].requires_grad_(tensor.requires_grad).requires_grad
    batch = tuple(ranks.spread(tensor, (Split(0), *rest)) for tensor in batch)
    loss = torch.func.functional_call(model, state, batch)
    trained = dict(reference.named_parameters())
    gradients = torch.autograd.grad(loss, [state[name] for name in trained])
    torch.testing.assert_close(
        [*map(ranks.whole, (loss, *gradients, *state.values()))],
        [expected, *(each.grad for each in trained.values()), *reference.state_dict().values()],
        rtol=1e-4,
        atol=1e-4,
    )
    assert ranks.gathered == []
    return gradients


@pytest.mark.parametrize(
    ("sizes", "rows", "fused"),
    [
        ((2,), 11, True),
        ((3,), 2, False),
        ((2, 2), 5, "grouped"),
        ((2, 2), 1, False),
        ((2, 2), 3, False),
    ],
)
def test_a_transformer_gathers_nothing(sizes, rows, fused):
    torch.manual_seed(0)
    gradients = step_in_process(Ranks(*sizes), Transformer(fused), tokens(rows))
    assert {gradient.spread[0] for gradient in gradients} == {Partial()}, "left for the buckets"


def test_a_block_has_two_all_reduces_each_way():
    ranks = Ranks(1, 2)
    step_in_process(ranks, Transformer(fused=False), tokens(5))
    wide = [x for x in ranks.resolved.values() if x.spread[1] == Partial() and 32 in x.shape]
    assert len(wide) == 4 + 2, "and one each for the embedding and for the head's backward"


@pytest.mark.parametrize(("ranks", "rows"), [(2, 11), (3, 2)])
def test_a_convolutional_network_gathers_nothing(ranks, rows):
    torch.manual_seed(0)
    batch = torch.randn(rows, 3, 10, 10), torch.randint(3, (rows,))
    step_in_process(Ranks(ranks), Convolutional(), batch)


def kinds_of_traffic(model, batch, **options):
    """Of a step on simulated GPUs, whose kernels are CUDA's."""
    mesh = amonarch.Simulator(dp=2, tp=2).mesh
    for name, module in model.named_modules():
        for own, value in list(module.named_parameters(recurse=False)):
            part = amonarch.shard(value.detach(), mesh, tp=split_of(f"{name}.{own}"))
            setattr(module, own, nn.Parameter(part))
    model, batch = amonarch.distribute(model, mesh), amonarch.shard(batch, mesh, dp=0)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    with mesh.activate(), mesh.traffic() as traffic:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return {entry.kind for entry in traffic}


@pytest.mark.parametrize(
    ("backend", "fused"),
    [
        (SDPBackend.FLASH_ATTENTION, "grouped"),
        (SDPBackend.EFFICIENT_ATTENTION, True),
        (SDPBackend.CUDNN_ATTENTION, True),
        (SDPBackend.MATH, "grouped"),
    ],
)
def test_no_attention_kernel_of_a_gpu_gathers(backend, fused):
    with sdpa_kernel(backend):
        kinds = kinds_of_traffic(Transformer(fused, dropout=0.1), tokens(5), fused=True)
    assert kinds == {"all_reduce"}


def operand(shape, relation=EQUAL, parameter=False):
    return Operand(Meta.contiguous(shape, torch.float32, "cpu"), (relation,), parameter)


def strategy_of(op, result, *args):
    return choose(op, args, {}, [operand(result).meta], [2])


def test_a_parameter_stays_though_it_is_the_smaller():
    rows = operand((64, 8), Split(0))
    for parameter, moved in ((True, 0), (False, 1)):
        operands = rows, operand((8, 2), Split(1), parameter)
        strategy = strategy_of(aten.mm.default, (64, 2), *operands)
        changed = [x.spread != wanted for x, wanted in zip(operands, strategy.inputs, strict=True)]
        assert changed == [at == moved for at in range(2)]


def test_an_op_without_a_rule_gathers():
    strategy = strategy_of(aten.trace.default, (), operand((4, 4), Split(0)))
    assert (strategy.gathers, strategy.inputs) == (True, ((EQUAL,),))


@pytest.mark.parametrize("sizes", [(2,), (2, 2)])
def test_a_strategy_that_is_carried_over_is_the_one_that_the_rules_give(sizes, monkeypatch):
    """For every view between small shapes, where sizes decide the most, and for a product."""

    def calls():
        shapes = [s for n in (2, 3, 4) for s in itertools.product((1, 2, 3, 4, 6), repeat=n)]
        draw = random.Random(0)
        for shape in shapes * 2:
            meta = operand(shape).meta
            x = Operand(meta, tuple(Split(draw.randrange(len(shape))) for _ in sizes))
            new = draw.choice([other for other in shapes if math.prod(other) == meta.numel])
            yield aten.view.default, (x, list(new)), {}, [operand(new).meta], sizes
            yield aten.mul.Tensor, (x, draw.random()), {}, [meta], sizes

    recalled, recall = [], precedents.recall
    monkeypatch.setattr(precedents, "recall", lambda *a: recalled.append(recall(*a)))
    monkeypatch.setattr(precedents, "_strategies", {})
    solved = [choose(*call) for call in calls()]
    pairs = [pair for pair in zip(recalled, solved, strict=True) if pair[0]]
    assert len(pairs) > 30 and [pair for pair in pairs if pair[0] != pair[1]] == []


def test_every_rule_names_an_op():
    removed = {"cholesky"}  # torch 2.16 no longer has it
    assert {name for name in RULES if not hasattr(aten, name)} <= removed


SHAPES = [(6, 4), (24,), (2, 3, 4), (3, 8), (1, 6, 1, 4), (2, 12, 1), (4, 6)]


@pytest.mark.parametrize("sizes", [(4,), (2, 2)])
def test_two_views_in_a_row_keep_the_values(sizes):
    whole, ranks = torch.arange(24.0).view(2, 3, 4), Ranks(*sizes)
    for dims in itertools.product(range(3), repeat=len(sizes)):
        tensor = ranks.spread(whole, tuple(map(Split, dims)))
        for first, second in zip(SHAPES, SHAPES[1:] + SHAPES[:1], strict=True):
            viewed = tensor.view(first).view(second)
            assert viewed.parts[0].shape == part_shape(second, viewed.spread, sizes)
            assert torch.equal(ranks.whole(viewed), whole.view(second))


BORROWED = {
    "cholesky": lambda a, b: torch.cholesky_inverse(torch.linalg.cholesky_ex(a)[0]),
    "inverse": lambda a, b: torch.linalg.inv_ex(a)[0] + torch.linalg.pinv(a),
    "lu": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor_ex(a)[:2], b),
    "factors": lambda a, b: torch.lu_unpack(*torch.linalg.lu_factor_ex(a)[:2])[2],
    "grid": lambda a, b: F.grid_sample(a[..., None], b.view(4, 2, 4, 2), align_corners=True),
}


@pytest.mark.parametrize("name", BORROWED)
def test_dtensors_rules_hold_where_all_dimensions_look_alike(name):
    torch.manual_seed(0)
    ranks, b = Ranks(2), torch.randn(4, 4, 4)
    a = b @ b.mT + 4 * torch.eye(4)
    for first, second in itertools.product([EQUAL, *map(Split, range(3))], repeat=2):
        result = BORROWED[name](ranks.spread(a, (first,)), ranks.spread(b, (second,)))
        torch.testing.assert_close(ranks.whole(result), BORROWED[name](a, b))
