"""Unedited models of transformers, recorded once and then given other masks and positions."""

import copy
import functools

import pytest
import torch

import amonarch

transformers = pytest.importorskip("transformers")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 64, "num_key_value_heads": 2}
OPTIONS = {
    "llama": GATED,
    "qwen3": {**GATED, "head_dim": 8},
    "mistral": {**GATED, "sliding_window": 4},
    "mixtral": {**GATED, "num_local_experts": 4},
    "gemma2": {**GATED, "head_dim": 8},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bert": {
        "intermediate_size": 64,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
}


def stock(name, **options):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **SIZES, **tokens, **OPTIONS[name], **options)
    auto = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config).train()
    if name == "opt":  # transformers 5.17 branches on a draw for LayerDrop, even at a rate of 0
        model.model.decoder.training = False
    return model


def batches(kind, count=6):
    """The first three hide nothing, which a recording must not take for granted."""
    for step in range(count):
        ids = torch.randint(1, 48, (4, 8), generator=torch.Generator().manual_seed(step))
        positions = torch.arange(8).repeat(4, 1)
        ends = torch.tensor([[8], [step], [3], [5]]) if step > 2 else torch.full((4, 1), 8)
        if kind == "padded":
            mask = positions < ends
            labels = ids.masked_fill(~mask, -100)
            yield {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
        else:
            yield {"input_ids": ids, "position_ids": positions % ends, "labels": ids}


BATCHES = {kind: [*batches(kind)] for kind in ("padded", "packed")}


def train(model, kind, place=lambda batch: batch, wrap=lambda step: step):
    optimizer, bodies = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4), []

    @wrap
    def step(batch):
        bodies.append(None)
        loss = model(**batch, use_cache=kind == "padded").loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return ([step(place(batch)) for batch in BATCHES[kind]], model.state_dict()), len(bodies)


def on_mesh(model, mesh, layout):
    """Moves the model, and gives what moves a batch."""
    if layout == "handles":
        amonarch.distribute(model, mesh)
        return lambda batch: amonarch.distribute(batch, mesh)
    amonarch.parallelize(model, mesh, **({} if layout == "copies" else {layout: "dp"}))
    return lambda batch: amonarch.shard(batch, mesh, **({} if layout == "tp" else {"dp": 0}))


@pytest.mark.parametrize(
    ("name", "kind", "layout"),
    [
        ("llama", "padded", "copies"),
        ("llama", "packed", "handles"),
        *(slow(name, "padded", "handles") for name in OPTIONS),
        *(slow(name, "packed", "copies") for name in ("gpt2", "mixtral")),
        *(slow("llama", "padded", layout) for layout in ("fsdp", "tp")),
    ],
)
def test_a_whole_training_step_records(pair, name, kind, layout):
    local = stock(name)
    place = on_mesh(model := copy.deepcopy(local), pair, layout)
    with pair.activate():
        outcome, bodies = train(model, kind, place, amonarch.compile)
    expected, _ = train(local, kind)
    torch.testing.assert_close(amonarch.fetch(outcome).result(), expected, rtol=1e-4, atol=1e-4)
    assert bodies == 3


@pytest.mark.parametrize(
    ("name", "kind", "layout", "blocks"),
    [
        ("llama", "padded", "fsdp", False),
        slow("llama", "packed", "fsdp", True),
        slow("llama", "padded", "tp", True),
        slow("gpt2", "padded", "copies", False),
    ],
)
def test_a_compiled_model_trains_in_an_eager_loop(pair, name, kind, layout, blocks):
    local = stock(name)
    place = on_mesh(model := copy.deepcopy(local), pair, layout)
    if blocks:
        model.model.layers = torch.nn.ModuleList(map(amonarch.compile, model.model.layers))
        model.gradient_checkpointing_enable()
    bodies = []
    innermost = next(module for path, module in model.named_modules() if path.endswith("0.mlp"))
    innermost.register_forward_pre_hook(lambda *_: bodies.append(None))
    with pair.activate():
        outcome, _ = train(model if blocks else amonarch.compile(model), kind, place)
    expected, _ = train(local, kind)
    torch.testing.assert_close(amonarch.fetch(outcome).result(), expected, rtol=1e-4, atol=1e-4)
    # A block has a mask or none, and backward recomputes it.
    assert len(bodies) <= (8 if blocks else 2)
