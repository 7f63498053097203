"""Models under `tp`, alone and with `fsdp`, against the same loop in one process."""

import collections
import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from amonarch import UsageError, fetch, from_pretrained, parallelize, shard

VOCABULARY = 37
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


def decoder(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **DECODER | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def text(vocabulary=VOCABULARY):
    """Two ranks do not divide the rows, and one row is padded."""
    tokens, mask = torch.randint(3, vocabulary, (3, 6)), torch.ones(3, 6, dtype=torch.int64)
    mask[1, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def stock(kind, plan=None, **options):
    return lambda: (decoder(kind, **options), text(), plan)


def lora(**options):
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(decoder("llama", **options), config), text(), None


def recomputed():
    model = decoder("qwen2", tie_word_embeddings=True)
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    return model, text(), None


def vit():
    sizes = {key: DECODER[key] for key in DECODER if "hidden" in key or "attention" in key}
    config = transformers.ViTConfig(**sizes, intermediate_size=10, image_size=8, patch_size=4)
    model = transformers.ViTForImageClassification(config)
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)][:-1]
    plan = dict(zip(layers, [*["colwise"] * 3, "rowwise", "colwise", "rowwise"], strict=True))
    return model, {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.tensor([0, 1, 1])}, plan


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6, padding_idx=4)
        self.conv = nn.Conv1d(6, 6, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 7), nn.GELU(), nn.Linear(7, 6))
            for _ in range(2)
        )
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.head = nn.Linear(6, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask, labels):
        x = self.conv(self.embed(input_ids).mT).mT
        for block in self.blocks:
            x = x + block(x)
        x = self.attention(x, x, x, key_padding_mask=attention_mask == 0)[0]
        return {"loss": F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


PLAIN_PLAN = {
    **dict.fromkeys(("blocks.*.1", "conv", "attention.in_proj_*", "head"), "colwise"),
    **dict.fromkeys(("blocks.*.3", "attention.out_proj"), "rowwise"),
}
GPT2_PLAN = {"*.c_attn": "colwise", "*.c_fc": "colwise", "*.c_proj": "rowwise", "wte": "rowwise"}
USUAL = {
    "llama": stock("llama"),
    "plain": lambda: (Plain(), text(), PLAIN_PLAN),
}
OTHERS = {
    "odd_heads": stock("llama", hidden_size=36, num_attention_heads=9, num_key_value_heads=3),
    "mixtral": stock("mixtral", num_local_experts=3),
    "gpt2": stock("gpt2", GPT2_PLAN, **NO_DROPOUT),
    "vit": vit,
    "lora": lora,
    "recomputed": recomputed,
}
ARCHITECTURES = {
    "phi3": stock("phi3"),
    "gpt_neox": stock("gpt_neox"),
    "olmo2": stock("olmo2"),
    "gemma3": stock("gemma3_text", head_dim=4, num_key_value_heads=1, sliding_window=4),
    "qwen3_moe": stock("qwen3_moe", head_dim=4, num_experts=4, **EXPERTS),
    "gpt_oss": stock("gpt_oss", head_dim=4, num_local_experts=4, num_experts_per_tok=2),
}


def train(model, batch, steps=2):
    """Each step accumulates two backward passes."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(steps):
        for _ in range(2):
            loss = model(**batch)["loss"]
            loss.backward()
        seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 1.0)]
        optimizer.step()
        optimizer.zero_grad()
    if hasattr(model, "generate"):
        prompt = {key: batch[key] for key in ("input_ids", "attention_mask")}
        seen.append(model.eval().generate(**prompt, max_new_tokens=3, do_sample=False))
    return seen, dict(model.state_dict())


def assert_trains_alike(mesh, make, fsdp, tp="tp"):
    model, batch, plan = make()
    expected = train(copy.deepcopy(model), batch)
    mesh = mesh if fsdp or tp != "tp" else mesh.slice(dp=0)
    parallelize(model, mesh, fsdp=fsdp, tp=tp, plan=plan)
    with mesh.activate():
        result = train(model, shard(batch, mesh, {fsdp: 0} if fsdp else {}))
    torch.testing.assert_close(fetch(result).result(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fsdp", [None, "dp"])
@pytest.mark.parametrize(
    "name", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_training_and_generating_equal_one_process(mesh, name, fsdp):
    assert_trains_alike(mesh, (USUAL | OTHERS)[name], fsdp)


@pytest.mark.slow
@pytest.mark.parametrize(("fsdp", "tp"), [("tp", "dp"), (None, ("dp", "tp"))])
def test_tp_along_the_first_mesh_dimension(mesh, fsdp, tp):
    assert_trains_alike(mesh, USUAL["plain"], fsdp, tp)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_other_shipped_plans(mesh, name):
    assert_trains_alike(mesh, ARCHITECTURES[name], None)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [None, "dp"])
@pytest.mark.timeout(600)
def test_a_pretrained_model_whose_heads_the_ranks_do_not_divide(mesh, fsdp):
    cls, name = transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        local = cls.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompts = ["The capital of France is", "One, two, three", "Water boils at about one"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompt = dict(tokenizer(prompts, padding=True, return_tensors="pt"))
    mesh = mesh if fsdp else mesh.slice(dp=0)
    model = from_pretrained(cls, name, mesh, fsdp=fsdp, tp="tp", dtype=torch.float32).result()

    def step(model, prompt):
        labels = prompt["input_ids"].where(prompt["attention_mask"].cumsum(1) > 1, -100)
        loss = model(**prompt, labels=labels).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        tokens = model.generate(**prompt, max_new_tokens=3, do_sample=False)
        return loss.detach(), norm, tokens, dict(model.state_dict())

    with mesh.activate():
        result = step(model, shard(prompt, mesh, {fsdp: 0} if fsdp else {}))
    # Torch's own sum of squares is less exact over a whole table than over its parts.
    torch.testing.assert_close(fetch(result).result(), step(local, prompt), rtol=2e-3, atol=2e-5)


@pytest.mark.slow
def test_bfloat16_is_as_close_to_float32_as_in_one_process(mesh):
    model, batch = decoder("llama"), text()

    def gradients(model, batch):
        model(**batch).loss.backward()
        return [parameter.grad.float() for parameter in model.parameters()]

    def error(found):
        return max((a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True))

    exact = gradients(copy.deepcopy(model), batch)
    local = gradients(copy.deepcopy(model).bfloat16(), batch)
    parallelize(model, mesh, fsdp="dp", tp="tp", dtype=torch.bfloat16)
    with mesh.activate():
        found = gradients(model, shard(batch, mesh, dp=0))
    assert 0 < error(fetch(found).result()) < 2 * error(local)


def traffic_along_tp(mesh, model, plan=None, fsdp=None):
    """What forward sends, and what backward does."""
    parallelize(model, mesh, fsdp=fsdp, tp="tp", plan=plan)
    batch = shard(text(), mesh, {fsdp: 0} if fsdp else {})
    with mesh.activate(), mesh.traffic() as forward:
        loss = model(**batch).loss
    with mesh.activate(), mesh.traffic() as backward:
        loss.backward()
    return [[item for item in way if "tp" in item.dims] for way in (forward, backward)]


BERT_PLAN = dict.fromkeys(("query", "key", "value", "intermediate.dense"), "colwise")


@pytest.mark.parametrize(
    ("kind", "plan", "fsdp"),
    [
        ("llama", None, None),
        ("llama", None, "dp"),
        ("bert", BERT_PLAN | {"output.dense": "rowwise"}, None),  # it normalizes after the residual
    ],
)
def test_a_block_has_two_all_reduces_each_way(mesh, kind, plan, fsdp):
    mesh = mesh if fsdp else mesh.slice(dp=0)
    models = (decoder(kind, num_hidden_layers=n, is_decoder=True) for n in (1, 2))
    one, two = (traffic_along_tp(mesh, model, plan, fsdp) for model in models)
    for fewer, more in zip(one, two, strict=True):
        assert collections.Counter(item.kind for item in more) == {"all_reduce": len(fewer) + 2}


def test_the_loss_never_gathers_the_vocabulary(mesh):
    small, large = (
        traffic_along_tp(mesh.slice(dp=0), decoder("llama", vocab_size=size))
        for size in (VOCABULARY, 1000)
    )
    for few, many in zip(small, large, strict=True):
        assert [item.nbytes for item in few] == [item.nbytes for item in many]


@pytest.mark.slow
def test_experts_stay_split_and_share_out_the_tokens(mesh):
    model = decoder("mixtral", num_local_experts=16, intermediate_size=64)
    parallelize(model, mesh, tp="tp")
    batch = text()
    with mesh.activate(), mesh.traffic() as traffic:
        model(**shard(batch, mesh, dp=0)).loss.backward()
    smallest_part = model.model.layers[0].mlp.experts.down_proj.nbytes // 2
    assert max(item.nbytes for item in traffic if item.kind == "all_gather") < smallest_part
    assert ("reduce_scatter", ("dp",)) in {(item.kind, item.dims) for item in traffic}


def shardings(model):
    return {name: dict(parameter.sharding) for name, parameter in model.named_parameters()}


def test_fsdp_splits_another_dimension_than_tp(mesh):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.LayerNorm(4, bias=False))
    parallelize(model, mesh, fsdp="dp", tp="tp", plan={"0": "colwise", "1": "rowwise"})
    assert shardings(model) == {
        "0.weight": {"dp": 1, "tp": 0},
        "0.bias": {"tp": 0},
        "1.weight": {"dp": 0, "tp": 1},
        "1.bias": {"dp": 0},
        "2.weight": {"dp": 0},
    }


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (stock("llama"), {"q_proj": 0, "o_proj": 1, "lm_head": 0, "norm": None}),
        # The plan of transformers 5.17 has the embedding only if that is tied.
        (stock("llama", tie_word_embeddings=True), {"embed_tokens": 0}),
        (OTHERS["mixtral"], {"experts.gate_up_proj": 1, "experts.down_proj": 2, "mlp.gate": None}),
        (OTHERS["gpt2"], {"c_fc.weight": 1, "c_fc.bias": 0, "c_proj.weight": 0, "wte": 0}),
        (lora, {"q_proj.base_layer": 0, "q_proj.lora_A": None, "q_proj.lora_B": 0}),
        (lora, {"o_proj.base_layer": 1, "o_proj.lora_A": 1, "o_proj.lora_B": None}),
    ],
)
def test_what_a_plan_splits(mesh, make, expected):
    model, _, plan = make()
    found = shardings(parallelize(model, mesh, tp="tp", plan=plan))
    for part, dim in expected.items():
        assert {found[name].get("tp") for name in found if part in name} == {dim}, part


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {},
            UsageError,
            r"ships no plan.*'blocks.\*.1': 'colwise', 'blocks.\*.3': 'rowwise'",
        ),
        ({"plan": {}}, UsageError, "splits nothing"),
        (
            {"plan": {"head": "colwise", "block.*.1": "colwise"}},
            UsageError,
            r"'block.\*.1' of",
        ),
        ({"plan": {"head": "columns"}}, UsageError, "'head' the style 'columns'"),
        ({"plan": {"head": 0}}, UsageError, "'head' the style 0"),
        ({"plan": {"blocks.0": "colwise"}}, UsageError, "Sequential.*'blocks.0.1'"),
        ({"plan": {"blocks.*.0": "rowwise"}}, UsageError, "LayerNorm"),
        ({"plan": {"h*": "colwise", "head": "rowwise"}}, UsageError, "give head different styles"),
        ({"plan": ["head"]}, TypeError, "maps patterns"),
        ({"plan": PLAIN_PLAN, "tp": None}, UsageError, "tp='tp'"),
        ({"plan": PLAIN_PLAN, "fsdp": ("dp", "tp")}, UsageError, "both name .* 'tp'"),
        ({"plan": PLAIN_PLAN, "tp": "gpu"}, ValueError, "'gpu'"),
    ],
)
def test_a_bad_plan_is_refused_before_the_model_is_changed(mesh, options, error, message):
    model = Plain()
    with pytest.raises(error, match=message):
        parallelize(model, mesh, **{"tp": "tp", **options})
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
