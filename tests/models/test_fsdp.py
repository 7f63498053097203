"""A model under `fsdp` gives what it gives in one process."""

import copy
import re

import manual
import peft
import pytest
import torch
import transformers
from torch import nn

import amonarch
from amonarch import fetch, parallelize, shard

SMALL = {"hidden_size": 12, "num_hidden_layers": 3, "num_attention_heads": 3}
DECODER = SMALL | {"vocab_size": 23, "intermediate_size": 8, "num_key_value_heads": 1}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
STOCK = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "mixtral": DECODER | {"num_local_experts": 3, "num_hidden_layers": 2},
    "gpt2": SMALL | NO_DROPOUT | {"vocab_size": 23, "n_positions": 16},
    "vit": SMALL | {"image_size": 8, "patch_size": 4, "intermediate_size": 10},
}


def stock(kind):
    config = transformers.AutoConfig.for_model(kind, **STOCK[kind])
    if kind == "vit":
        return transformers.AutoModelForImageClassification.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch_for(kind, rows):
    if kind == "vit":
        return {"pixel_values": torch.randn(rows, 3, 8, 8), "labels": torch.randint(2, (rows,))}
    tokens = torch.randint(23, (rows, 6))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens < 5, -100)}


def train(model, batches, put=lambda batch: batch, accumulation=1, lr=0.1):
    """The one-device loop. Gives the losses and the gradients' norms."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5), []
    for at, batch in enumerate(batches, 1):
        loss = model(**put(batch)).loss
        loss.backward()
        seen.append(loss.detach())
        if at % accumulation == 0:
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad()
    return seen


async def check_training(local, model, mesh, batches, tolerance=1e-4, **options):
    expected = train(local, batches, **options)
    with mesh.activate():
        seen = train(model, batches, lambda batch: shard(batch, mesh, dp=0), **options)
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(await fetch(seen), expected, **close)
    torch.testing.assert_close(await fetch(model.state_dict()), local.state_dict(), **close)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "vit", "mixtral"])
async def test_stock_models_train_as_in_one_process(pair, kind):
    local = stock(kind)
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp")
    await check_training(local, model, pair, [batch_for(kind, rows) for rows in (4, 4, 3)])


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
async def test_a_mixture_that_classifies_its_last_token_trains_as_in_one_process(pair, experts):
    config = transformers.MixtralConfig(**STOCK["mixtral"], pad_token_id=0)
    local = transformers.AutoModelForSequenceClassification.from_config(
        config, experts_implementation=experts
    )
    batches = [batch_for("mixtral", n) | {"labels": torch.randint(2, (n,))} for n in (4, 3)]
    await check_training(local, parallelize(copy.deepcopy(local), pair, fsdp="dp"), pair, batches)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("keep_gathered", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_checkpointing_with_accumulation(pair, reentrant, keep_gathered):
    local = stock("llama")
    local.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp", keep_gathered=keep_gathered)
    batches = [batch_for("llama", 4) for _ in range(4)]
    await check_training(local, model, pair, batches, accumulation=2)


async def test_lora_leaves_frozen_parameters_alone(pair):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    local = peft.get_peft_model(stock("llama"), config)
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp")
    await check_training(local, model, pair, [batch_for("llama", 4) for _ in range(2)])


@pytest.mark.parametrize("fsdp", ["dp", None])
async def test_bfloat16_keeps_parameters_and_gradients_in_theirs(pair, fsdp):
    local, batch = stock("llama"), batch_for("llama", 4)
    model = parallelize(copy.deepcopy(local), pair, fsdp=fsdp, dtype=torch.bfloat16)
    halved = copy.deepcopy(local)
    for parameter in halved.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = halved(**batch)
    expected.loss.backward()
    with pair.activate():
        output = model(**shard(batch, pair, dp=0))
        output.loss.backward()
    torch.testing.assert_close(await fetch(output.logits), expected.logits)
    assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
    grads = await fetch([p.grad for p in model.parameters()])
    wanted = [p.grad.float() for p in halved.parameters()]
    torch.testing.assert_close(grads, wanted, atol=4e-3, rtol=0.02)


@pytest.mark.parametrize("keep_gathered", [False, True])
async def test_greedy_generation(pair, keep_gathered):
    local, prompt = stock("llama").eval(), torch.randint(3, 23, (2, 3))
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp", keep_gathered=keep_gathered)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with pair.activate():
        tokens = model.generate(shard(prompt, pair, dp=0), **options)
    assert torch.equal(await fetch(tokens), local.generate(prompt, **options))


@pytest.mark.slow
async def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    local, loader = stock("llama").eval(), [batch_for("llama", rows) for rows in (4, 3)]
    local.save_pretrained("base")
    await manual.run(*manual.snippets("sharding-a-model"), name="base", loader=loader)
    optimizer, losses = torch.optim.AdamW(local.parameters()), []
    for batch in loader:
        losses.append(local(**batch).loss)
        losses[-1].backward()
        nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    printed = capsys.readouterr().out
    seen = [*map(float, re.findall(r"tensor\((.*)\)", printed))]
    assert seen == pytest.approx([loss.item() for loss in losses], abs=2e-4)
    assert printed.endswith("torch.Size([64, 64]) {'dp': 0}\n7 {'dp': 0}\n")
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(tuned.state_dict(), local.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("whole_step", [False, True])
async def test_a_stock_model_is_replayed(pair, whole_step):
    local = stock("llama")
    model = parallelize(copy.deepcopy(local), pair, fsdp="dp")
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.1) for each in (local, model)}

    def step(model, call, batch):
        loss = call(**batch, use_cache=False).loss
        loss.backward()
        optimizers[model].step()
        optimizers[model].zero_grad()
        return loss.detach()

    run = amonarch.compile(step, warmup=1) if whole_step else step
    call = model if whole_step else amonarch.compile(model)
    for batch in [batch_for("llama", 3) for _ in range(5)]:
        with pair.activate():
            loss = run(model, call, shard(batch, pair, dp=0))
        torch.testing.assert_close(await fetch(loss), step(local, local, batch))
    torch.testing.assert_close(await fetch(model.state_dict()), local.state_dict())


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_pretrained_model_trains_and_generates_as_in_one_process(pair):
    cls, name = transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        local = cls.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    model = await amonarch.from_pretrained(cls, name, pair, fsdp="dp", torch_dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of France is", "One, two, three,", "Water boils at"]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    await check_training(local, model, pair, [batch | {"labels": labels}] * 2, 1e-3, lr=0.01)
    options = {"max_new_tokens": 4, "do_sample": False}
    with pair.activate():
        tokens = model.generate(**shard(batch, pair, dp=0), **options)
    assert torch.equal(await fetch(tokens), local.generate(**batch, **options))
