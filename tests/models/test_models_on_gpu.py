"""A sharded Llama gives what plain torch gives on the same GPU, with its fused kernels."""

import copy

import pytest
import torch
import transformers
from support import cuda_mesh

import amonarch
from amonarch import fetch, parallelize, shard

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

CONFIG = transformers.LlamaConfig(
    vocab_size=1001,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
WRAPPERS = {
    "eager": lambda step: step,
    "replayed": amonarch.compile(warmup=1),
    "graphed": amonarch.compile(warmup=1, backend="cudagraphs"),
}


@pytest.fixture(scope="module")
def gpus():
    with cuda_mesh(gpu=2) as mesh:
        yield mesh


def twins(mesh, option):
    torch.manual_seed(0)
    local = transformers.LlamaForCausalLM(CONFIG)
    return parallelize(copy.deepcopy(local), mesh, **{option: "gpu"}), local.cuda()


def train(model, batches, half, wrap=WRAPPERS["eager"]):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)

    @wrap
    def step(tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return [step(tokens) for tokens in batches], model.state_dict()


@pytest.mark.parametrize("option", ["fsdp", "tp"])
@pytest.mark.parametrize(
    ("form", "half"), [("eager", False), ("eager", True), ("replayed", True), ("graphed", False)]
)
async def test_training(gpus, option, form, half):
    model, local = twins(gpus, option)
    batches = torch.randint(CONFIG.vocab_size, (5, 3, 64)).unbind()
    expected = train(local, [tokens.cuda() for tokens in batches], half)
    remote = shard(batches, gpus, **({"gpu": 0} if option == "fsdp" else {}))
    with gpus.activate():
        actual = train(model, remote, half, WRAPPERS[form])
    close = 2e-2 if half else 1e-4
    torch.testing.assert_close(
        await fetch(actual), expected, check_device=False, atol=close, rtol=close
    )


@pytest.mark.parametrize("option", ["fsdp", "tp"])
async def test_generation(gpus, option):
    model, local = twins(gpus, option)
    prompt = torch.randint(CONFIG.vocab_size, (2, 5))
    expected = local.generate(prompt.cuda(), max_new_tokens=4, do_sample=False)
    with gpus.activate():
        actual = model.generate(shard(prompt, gpus), max_new_tokens=4, do_sample=False)
    torch.testing.assert_close(await fetch(actual), expected, check_device=False)
