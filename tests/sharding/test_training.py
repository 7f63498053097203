"""Stock models, trained by a loop for one device, equal one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import distribute, fetch, shard


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)
        )

    def forward(self, x):
        y = checkpoint(self.body[0], x, use_reentrant=False)
        return F.relu(x + self.body[1:](y))


def resnet():
    stem = nn.Conv2d(3, 4, 3, 2), nn.SyncBatchNorm(4), nn.ReLU(True), nn.MaxPool2d(2)
    model = nn.Sequential(
        *stem, Residual(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    batch = torch.randn(5, 3, 12, 12), torch.randint(3, (5,))
    return model, batch, lambda model, x, y: F.cross_entropy(model(x), y)


def llama(heads=4, shared=2):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=4 * heads,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=shared,
    )
    tokens, mask = torch.randint(31, (5, 6)), torch.ones(5, 6, dtype=torch.int64)
    mask[3, 4:] = 0
    batch = tokens, mask, tokens.masked_fill(mask == 0, -100)

    def loss(model, tokens, mask, labels):
        return model(tokens, attention_mask=mask, labels=labels).loss

    return transformers.LlamaForCausalLM(config), batch, loss


def split_by_hand(model, mesh):
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            dim = int(name.endswith(("o_proj", "down_proj")))
            module.weight = nn.Parameter(shard(module.weight.detach(), mesh, tp=dim))
    return distribute(model, mesh)


def train(model, batch, loss_of, wrap=lambda step: step, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(*batch):
        loss = loss_of(model, *batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return [step(*batch) for _ in range(steps)], dict(model.state_dict())


def assert_trains_alike(mesh, job, place, dims, **options):
    model, batch, loss_of = job
    expected = train(copy.deepcopy(model), batch, loss_of, steps=options.get("steps", 2))
    model, batch = place(model, mesh), shard(batch, mesh, **dims)
    with mesh.activate(), mesh.traffic() as traffic:
        result = train(model, batch, loss_of, **options)
    torch.testing.assert_close(fetch(result).result(), expected, rtol=1e-4, atol=1e-5)
    return {entry.kind for entry in traffic}


@pytest.mark.parametrize("make", [resnet, llama])
def test_data_parallelism_gathers_nothing(pair, make):
    assert assert_trains_alike(pair, make(), distribute, {"dp": 0}) == {"all_reduce"}


def test_tensor_parallelism_gathers_nothing(mesh):
    assert assert_trains_alike(mesh, llama(), split_by_hand, {"dp": 0}) == {"all_reduce"}


def test_heads_that_the_ranks_do_not_divide(mesh):
    assert_trains_alike(mesh.slice(dp=0), llama(9, 3), split_by_hand, {})


def test_a_compiled_step(pair):
    wrap = amonarch.compile(warmup=1)
    assert_trains_alike(pair, resnet(), distribute, {"dp": 0}, wrap=wrap, steps=4)
