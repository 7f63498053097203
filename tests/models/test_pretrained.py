"""`from_pretrained` and `save_pretrained`, against transformers' own."""

import os

import manual
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import amonarch
from amonarch import CheckpointError, fetch, from_pretrained, parallelize, save_pretrained

SMALL = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3}
DECODER = SMALL | {"vocab_size": 23, "intermediate_size": 10, "num_key_value_heads": 1}
MODELS = {
    "llama": ("AutoModelForCausalLM", DECODER | {"tie_word_embeddings": True, "dtype": "bfloat16"}),
    "mixtral": ("AutoModelForCausalLM", DECODER | {"num_local_experts": 3}),
    "gpt2": ("AutoModelForCausalLM", SMALL | {"vocab_size": 23, "n_positions": 8}),
    "vit": ("AutoModelForImageClassification", SMALL | {"image_size": 8, "patch_size": 4}),
}
RARER = {
    "gpt_oss": ("AutoModelForCausalLM", DECODER | {"num_local_experts": 5, "head_dim": 4}),
    "mamba": ("AutoModelForCausalLM", SMALL | {"vocab_size": 23}),
    "roberta": ("AutoModelForMaskedLM", SMALL | {"vocab_size": 23, "intermediate_size": 10}),
    "t5": ("AutoModelForSeq2SeqLM", SMALL | {"vocab_size": 23, "d_ff": 8, "num_decoder_layers": 1}),
}


def stock(kind):
    name, options = (MODELS | RARER)[kind]
    cls = getattr(transformers, name)
    return cls, cls.from_config(transformers.AutoConfig.for_model(kind, **options))


async def everything(model):
    return await fetch({**model.state_dict(), **dict(model.named_buffers())})


def weights_in(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return dict(sorted(item for file in files for item in file.items()))


@pytest.mark.parametrize(
    "kind", [*MODELS, *(pytest.param(k, marks=pytest.mark.slow) for k in RARER)]
)
async def test_a_model_loads_and_exports_as_transformers_does(mesh, tmp_path, kind):
    cls, model = stock(kind)
    model.save_pretrained(tmp_path, max_shard_size=2000)
    (tmp_path / "tokenizer.json").write_text("mine")
    local, original = cls.from_pretrained(tmp_path), weights_in(tmp_path)
    expected = await everything(local)
    with mesh.activate():
        model = await from_pretrained(cls, tmp_path, mesh, fsdp=("dp", "tp"))
    assert type(model) is type(local) and not model.training
    assert model.config.to_dict() == local.config.to_dict()
    assert [name for name, _ in model.named_parameters()] == [*dict(local.named_parameters())]
    assert all(p.sharding == {"dp": 0, "tp": 0} and p.requires_grad for p in model.parameters())
    assert_same(await everything(model), expected)

    with torch.device("meta"):
        blank = cls.from_config(local.config)
    assert_same(await everything(parallelize(blank, mesh, fsdp="tp", weights=tmp_path)), expected)

    for folder in (tmp_path, tmp_path / "refused"):
        with pytest.raises(amonarch.UsageError, match=r"amonarch\.save_pretrained"):
            model.save_pretrained(folder)
    assert_same(weights_in(tmp_path), original)
    assert not (tmp_path / "refused").exists()
    await save_pretrained(model, tmp_path)
    names = {"config.json", "model.safetensors", "tokenizer.json"}
    assert set(os.listdir(tmp_path)) - {"generation_config.json"} == names
    assert_same(weights_in(tmp_path), original)
    assert_same(await everything(cls.from_pretrained(tmp_path)), expected)


async def test_options_prefixes_and_weights_that_do_not_fit(pair, tmp_path):
    _, local = stock("llama")
    local.model.save_pretrained(tmp_path)  # whose keys lack the prefix
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    options = {"torch_dtype": torch.float32, "attn_implementation": "eager", "use_cache": False}
    model = await from_pretrained(AutoModelForCausalLM, tmp_path, pair, **options)
    assert_same(await fetch(model.state_dict()), local.float().state_dict())
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.max_new_tokens == 3

    with pytest.raises(CheckpointError, match=r"missing: score\.weight.*strict=False"):
        from_pretrained(AutoModelForSequenceClassification, tmp_path, pair)
    with pytest.raises(CheckpointError, match=r"embed_tokens\.weight is \(23, 12\)"):
        from_pretrained(AutoModelForCausalLM, tmp_path, pair, vocab_size=24)
    model = await from_pretrained(
        AutoModelForSequenceClassification, tmp_path, pair, fsdp="dp", strict=False, num_labels=50
    )
    assert 0.015 < (await fetch(model.score.weight)).std() < 0.025


async def test_options_that_choose_files_or_would_place_weights(pair, tmp_path):
    (_, plain), (cls, other) = stock("gpt2"), stock("gpt2")
    plain.save_pretrained(tmp_path)
    other.save_pretrained(tmp_path, variant="ema", max_shard_size=2000)
    model = await from_pretrained(cls, tmp_path, pair, variant="ema")
    assert_same(await fetch(model.state_dict()), other.state_dict())
    model = await from_pretrained(cls, tmp_path, pair, n_positions=9, ignore_mismatched_sizes=True)
    assert model.transformer.wpe.weight.shape == (9, 12)
    with pytest.raises(TypeError, match=r"device_map.*fsdp"):
        from_pretrained(cls, tmp_path, pair, device_map="auto")
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(cls, tmp_path / "absent", pair)


async def test_an_expert_that_is_missing_is_named(pair, tmp_path):
    cls, local = stock("mixtral")
    local.save_pretrained(tmp_path)
    state = {k: v for k, v in weights_in(tmp_path).items() if "experts.1.w3" not in k}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        from_pretrained(cls, tmp_path, pair)


async def test_a_stock_model_on_meta_is_initialised_by_its_own_code(mesh, one):
    _, local = stock("mixtral")
    states = []
    for other, fsdp in ((one, None), (mesh, "dp")):
        torch.manual_seed(0)
        with torch.device("meta"):
            _, model = stock("mixtral")
        states.append(await everything(parallelize(model, other, fsdp=fsdp)))
    assert_same(*states)
    for name, expected in (await everything(local)).items():
        torch.testing.assert_close(states[0][name].std(), expected.std(), atol=0, rtol=0.5)


async def test_weights_that_tp_splits_by_columns_load_and_export(mesh, tmp_path):
    cls, local = stock("llama")
    local.save_pretrained(base := tmp_path / "base")
    model = await from_pretrained(cls, base, mesh, fsdp="dp", tp="tp")
    assert model.model.layers[0].mlp.down_proj.weight.sharding["tp"] == 1
    assert_same(await fetch(model.state_dict()), local.state_dict())
    await save_pretrained(model, tmp_path / "out")
    assert_same(weights_in(tmp_path / "out"), weights_in(base))
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


async def test_an_adapter_is_exported_as_peft_does(pair, tmp_path):
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(stock("llama")[1], config)
    model.save_pretrained(tmp_path / "theirs")
    parallelize(model, pair, fsdp="dp")
    with pytest.raises(amonarch.UsageError, match=r"amonarch\.save_pretrained"):
        model.save_pretrained(tmp_path / "refused")
    assert os.listdir(tmp_path) == ["theirs"]
    await save_pretrained(model, tmp_path / "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))
    assert_same(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"))


async def test_the_page_on_weights(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock("llama")[1].save_pretrained("base")
    given = {"amonarch": amonarch, "torch": torch, "nn": torch.nn, "mesh": pair}
    names = await manual.run(*manual.snippets("weights"), **given)
    assert_same(weights_in(tmp_path / "tuned"), weights_in(tmp_path / "base"))
    assert names["model"][0].weight.sharding == {"dp": 0}
