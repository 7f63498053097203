"""The parallel examples against the local run. Gradients are compared raw, or through SGD."""

import asyncio
import copy
import gc

import finetune_hf
import pipeline
import pytest
import tensor_parallel
import torch
import zero3
from generate_while_training import Generator, Trainer
from local_run import make_optimizer, train_locally
from support import Gate, eventually
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader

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


# ZeRO-3


def shard(model, mesh):
    return [zero3.ShardedLayer(layer, mesh) for layer in model.layers]


async def assert_shards(shards, wholes):
    for part, whole in zip(shards, wholes, strict=True):
        joined, flat = torch.cat(await amonarch.fetch_all(part)), parameters_to_vector(whole)
        assert len(joined) - len(flat) < part.mesh.size()
        assert_close(joined[: len(flat)], flat)


@pytest.mark.parametrize("ranks", [2, 3])
async def test_zero3_gradients(mesh, ranks):
    mesh = mesh.flatten("dp").slice(dp=slice(0, ranks))
    model, (batch,) = make_model(), make_batches(1, rows=6)
    local, expected = local_backward(model, batch)
    layers = shard(model, mesh)
    assert_close(await amonarch.fetch_shard(zero3.forward_backward(mesh, layers, batch)), expected)
    wholes = [gradients(layer).values() for layer in local.layers]
    await assert_shards([layer.shard.grad for layer in layers], wholes)


async def test_zero3_training(pair):
    model, batches = make_model(), make_batches(3)
    losses, _ = train_locally(model, batches)
    assert_close(await zero3.train(pair, model, batches), losses)


async def test_zero3_drops_out_what_data_parallelism_does(pair):
    model, (batch,) = make_model(dropout=0.3), make_batches(1)
    plain = amonarch.distribute(copy.deepcopy(model), pair)
    layers, rows = shard(model, pair), amonarch.distribute(batch, pair, {"dp": 0})
    with torch.random.fork_rng(devices=[]), pair.vary_rng("dp"):
        next_token_loss(plain(rows[:, :-1]), rows).backward()
    zero3.forward_backward(pair, layers, batch)
    wholes = amonarch.reduce([[*gradients(layer).values()] for layer in plain.layers], "dp", "avg")
    await assert_shards([layer.shard.grad for layer in layers], await amonarch.fetch_shard(wholes))


async def bytes_held(mesh):
    gc.collect()
    for stream in (zero3.MAIN, zero3.COMMS):
        with mesh.activate(), stream.activate():
            await torch.empty(0)
    return (await mesh.status())[0].tensor_bytes


async def test_zero3_keeps_only_shards_between_steps(pair):
    before, model = await bytes_held(pair), make_model(width=64)
    whole = parameters_to_vector(model.parameters()).nbytes
    layers = shard(model, pair)
    optimizer = make_optimizer(layer.shard for layer in layers)
    zero3.forward_backward(pair, layers, *make_batches(1))
    optimizer.step()
    # Half each of the parameters, the gradients and the momentum.
    assert await bytes_held(pair) - before == pytest.approx(3 * whole / 2, rel=0.001)


@pytest.mark.parametrize("call", [3, 8 + 3], ids=["forward", "backward"])
async def test_zero3_gathers_the_next_layer_while_one_computes(pair, tmp_path, monkeypatch, call):
    """The main stream is held inside the fourth of eight layers that it runs in one direction."""
    before, model = await bytes_held(pair), make_model(width=64, layers=6)
    weights = [parameters_to_vector(layer.parameters()).detach() for layer in model.layers]
    weights += weights[::-1]
    layers, gate, gathers, calls = shard(model, pair), Gate(tmp_path), [], []
    gather = zero3.ShardedLayer.gather

    def watched_gather(layer):
        full, borrow = gather(layer)
        gathers.append(amonarch.fetch_shard(full))
        return full, borrow

    def hold(_, args):
        calls.append(amonarch.ready(gate.hold(args[0].detach())) if len(calls) == call else None)

    monkeypatch.setattr(zero3.ShardedLayer, "gather", watched_gather)
    for layer in model.layers:
        layer.register_forward_pre_hook(hold)
    with gate:
        loss = zero3.forward_backward(pair, layers, *make_batches(1, rows=2))
        eventually(gate.reached)
        prefetched = await asyncio.wait_for(gathers[call + 1], PATIENCE)
        held = (await pair.status())[0].tensor_bytes - before
        assert not calls[call].done() and not gathers[call + 2].done()
    assert_close(prefetched.flatten(), weights[call + 1])
    shards = sum(layer.shard.nbytes for layer in layers)
    shard_gradients = sum(whole.nbytes / 2 for whole in weights[8:call])
    assert round((held - shards - shard_gradients) / weights[call].nbytes) == 2
    await loss


# Generating while training


async def test_each_sample_comes_from_the_weights_of_its_step(mesh):
    model, batches, prompt = make_model(), make_batches(4), torch.randint(11, (16, 6))
    losses, versions = train_locally(model, batches)
    expected = [version.generate(prompt, 2, temperature=0) for version in versions]
    assert not any(map(torch.equal, expected, expected[1:]))
    trainer, generator = Trainer(model, mesh.slice(dp=0)), Generator(model, mesh.slice(dp=1))
    training = asyncio.create_task(trainer.train(batches))
    samples = [sample async for sample in generator.follow(trainer, training, prompt, 2)]
    assert (samples[0][0], samples[-1][0]) == (0, len(batches))
    assert_close([tokens for _, tokens in samples], [expected[steps] for steps, _ in samples])
    assert_close(training.result(), losses)
    assert_close(
        await amonarch.fetch_shard(generator.model.state_dict()), versions[-1].state_dict()
    )


async def test_training_goes_on_while_the_generator_is_held(mesh, tmp_path):
    model, batches, prompt = make_model(), make_batches(4), torch.randint(11, (16, 6))
    losses, versions = train_locally(model, batches)
    trainer, generator = Trainer(model, mesh.slice(dp=0)), Generator(model, mesh.slice(dp=1))
    with Gate(tmp_path) as gate:
        gate.hold(next(generator.model.parameters()).detach())
        training = asyncio.create_task(trainer.train(batches))
        sample = asyncio.ensure_future(anext(generator.follow(trainer, training, prompt, 2)))
        assert_close(await asyncio.wait_for(training, PATIENCE), losses)
        assert not sample.done()
    steps, tokens = await sample
    assert steps < len(batches)  # later steps did not reach the copy that was under way
    assert_close(
        await amonarch.fetch_shard(generator.model.state_dict()), versions[steps].state_dict()
    )
    assert_close(tokens, versions[steps].generate(prompt, 2, temperature=0))


# Fine-tuning a Hugging Face model


def make_gpt2(attention="sdpa"):
    from transformers import AutoModelForCausalLM, GPT2Config

    sizes = {"vocab_size": 23, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def make_loader(lengths):
    def row(length):
        present = (torch.arange(6) < length).long()
        return {"input_ids": torch.randint(1, 23, (6,)) * present, "attention_mask": present}

    return DataLoader([row(length) for length in lengths], batch_size=4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
async def test_finetuning_with_padding_on_no_rank_one_rank_and_both(pair, attention):
    loader = make_loader([*(6, 6, 6, 6), *(6, 6, 2, 3), *(4, 6, 1, 5), 5])  # the last is too short
    local, expected = make_gpt2(attention), []
    model = amonarch.distribute(copy.deepcopy(local), pair)
    optimizer = make_optimizer(local.parameters())
    for batch in loader:
        optimizer.zero_grad()
        loss = finetune_hf.local_loss(local, batch)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    steps = finetune_hf.finetune(pair, model, make_optimizer(model.parameters()), loader)
    assert_close([loss async for loss in steps], expected, rtol=1e-5, atol=0)
    for rank in await amonarch.fetch_all((model.state_dict(), gradients(model))):
        assert_close(rank, (local.state_dict(), gradients(local)))


def test_a_plain_mask_with_padding_on_one_rank_is_refused(pair):
    model = amonarch.distribute(make_gpt2(), pair)
    (batch,) = make_loader([6, 6, 2, 3])
    with pair.activate(), pytest.raises(amonarch.RanksDisagree):
        model(**amonarch.distribute(batch, pair, {"dp": 0}))
