"""CUDA's own kernels accept the parts that the sharding rules give them, and none gathers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amonarch
from amonarch import distribute, shard
from amonarch.testing import finish_work


@pytest.fixture
def square(eight):
    return eight.slice(gpu=slice(4)).split(gpu=("dp", "tp"), dp=2)


def kinds_of_traffic(mesh, forward):
    with mesh.activate(), mesh.traffic() as traffic:
        loss = forward().float().sum()
        loss.backward()
    amonarch.fetch(loss).result()
    finish_work(mesh, timeout=60)
    return {entry.kind for entry in traffic}


@pytest.mark.parametrize("mask_rows", [None, 0])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_on_uneven_rows_and_split_heads(square, backend, mask_rows):
    query = shard(torch.randn(5, 4, 7, 16).half(), square, dp=0, tp=1).requires_grad_()
    mask = None if backend == "FLASH" else shard(torch.rand(5, 1, 7, 7) > 0.5, square, dp=mask_rows)
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        kinds = kinds_of_traffic(
            square, lambda: F.scaled_dot_product_attention(query, query, query, mask, 0.25)
        )
    assert kinds <= {"all_reduce"}


@pytest.mark.parametrize("training", [True, False])
def test_convolution_norms_and_dropout_on_uneven_rows(square, training):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.RMSNorm(72), nn.LayerNorm(72))
    model, images = (
        distribute(model.train(training), square),
        shard(torch.randn(5, 3, 8, 8), square, dp=0),
    )
    assert kinds_of_traffic(square, lambda: model(images)) <= {"all_reduce"}
