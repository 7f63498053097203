"""The parallel examples against the local run. Gradients are compared raw, or through SGD."""

import asyncio
import copy

import pipeline
import pytest
import tensor_parallel
import torch
from local_run import train_locally
from support import Gate
from torch.testing import assert_close

import amonarch
from amonarch.demo.gpt import GPT, Config, next_token_loss

PATIENCE = 60


def make_model(**options):
    config = {"vocabulary": 11, "context": 6, "width": 16, "heads": 4, "layers": 2} | options
    return GPT(Config(**config)).double()


def make_batches(count, rows=8):
    return list(torch.randint(11, (count, rows, 7)))


def local_backward(model, batch):
    model = copy.deepcopy(model)
    loss = next_token_loss(model(batch[:, :-1]), batch)
    loss.backward()
    return model, loss.detach()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


# Tensor parallelism


def tp_share(name, tensor, coordinate):
    if name.endswith(("qkv.weight", "up.weight")):
        return tensor.chunk(2, 0)[coordinate]
    return tensor.chunk(2, 1)[coordinate] if name.endswith("out.weight") else tensor


async def assert_tp_shares(actual, whole):
    for rank, shares in enumerate(await amonarch.fetch_all(actual)):
        assert_close(shares, {name: tp_share(name, t, rank % 2) for name, t in whole.items()})


async def test_tensor_parallel_gradients(mesh):
    model, (batch,) = make_model(), make_batches(1)
    local, expected = local_backward(model, batch)
    tensor_parallel.parallelize(model, mesh)
    loss = tensor_parallel.forward_backward(mesh, model, batch)
    assert_close(await amonarch.fetch_all(loss), [expected] * 4)
    await assert_tp_shares(gradients(model), gradients(local))


async def test_tensor_parallel_training(mesh):
    model, batches = make_model(), make_batches(3)
    losses, versions = train_locally(model, batches)
    assert_close(await tensor_parallel.train(mesh, model, batches), losses)
    await assert_tp_shares(model.state_dict(), versions[-1].state_dict())


async def test_tensor_parallel_dropout_differs_along_dp_only(mesh):
    model, kept = make_model(dropout=0.5), []
    model.layers[1].dropout.register_forward_hook(lambda _, args, y: kept.append(y != 0))
    tensor_parallel.parallelize(model, mesh)
    tensor_parallel.forward_backward(mesh, model, *make_batches(1))
    a, b, c, d = await amonarch.fetch_all(kept[0])
    assert torch.equal(a, b) and torch.equal(c, d) and not torch.equal(a, c)


# Pipeline parallelism


@pytest.mark.parametrize(("count", "microbatches"), [(4, 8), (4, 2), (2, 3), (1, 2)])
async def test_pipeline_gradients(mesh, count, microbatches):
    model, (batch,) = make_model(), make_batches(1)
    local, expected = local_backward(model, batch)
    stages = pipeline.cut(model, mesh.flatten("all").split(all=("pp", "rest"), pp=count))
    loss = pipeline.forward_backward(stages, batch, microbatches)
    assert len({parameter.mesh for parameter in model.parameters()}) == count
    assert_close(await amonarch.fetch_shard(loss), expected)
    for name, grad in gradients(model).items():
        assert_close(await amonarch.fetch_shard(grad), local.get_parameter(name).grad)


async def test_pipeline_training(mesh):
    model, batches = make_model(), make_batches(3)
    losses, _ = train_locally(model, batches)
    assert_close(await pipeline.train(mesh.rename(dp="pp"), model, batches), losses)


async def test_pipeline_alternates_one_forward_with_one_backward(mesh):
    stages = pipeline.cut(make_model(), mesh.flatten("pp"))
    logs = {stage.layers: [] for stage in stages}

    def note(layers, args, y):
        logs[layers].append("F")
        y.register_hook(lambda _: logs[layers].append("B"))

    for layers in logs:
        layers.register_forward_hook(note)
    await pipeline.forward_backward(stages, *make_batches(1, rows=6), microbatches=6)
    orders = ["".join(log) for log in logs.values()]
    assert orders == ["FFFFBFBFBBBB", "FFFBFBFBFBBB", "FFBFBFBFBFBB", "FBFBFBFBFBFB"]


async def test_first_stage_runs_ahead_while_the_last_is_held(mesh, tmp_path):
    first, last = stages = pipeline.cut(make_model(), mesh.rename(dp="pp"))
    outputs = []
    first.layers.register_forward_hook(lambda _, args, y: outputs.append(amonarch.ready(y)))
    with Gate(tmp_path) as gate:
        gate.hold(next(last.layers.parameters()).detach())
        loss = pipeline.forward_backward(stages, *make_batches(1), microbatches=4)
        await asyncio.wait_for(outputs[1], PATIENCE)
        assert not outputs[2].done()
    await loss
