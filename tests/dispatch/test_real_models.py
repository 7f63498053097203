"""Models that were not written for amonarch give what they give locally."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from twins import assert_matches_local, gradients

GPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def gpt2():
    # In eval mode, since dropout draws other numbers on the workers.
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()


@pytest.fixture(scope="module")
def batch():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is", "One program drives many devices, and each of them"]
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def test_gpt2_trains(one, gpt2, batch):
    def train(model, batch):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        output = model(**batch, labels=labels)
        output.loss.backward()
        optimizer.step()
        with torch.no_grad():
            loss_after = model(**batch, labels=labels).loss
        assert loss_after < output.loss
        return output.logits, output.loss, gradients(model), loss_after

    assert_matches_local(one, train, gpt2, batch, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("beams", [1, 2])
def test_gpt2_generates(one, gpt2, batch, beams):
    def generate(model, batch):
        return model.generate(**batch, max_new_tokens=5, num_beams=beams, pad_token_id=50256)

    assert_matches_local(one, generate, gpt2, batch)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resnet(pair, layout):
    def train(model, images, labels):
        model, images = model.to(memory_format=layout), images.to(memory_format=layout)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(images, labels=labels).loss.backward()
            optimizer.step()
        return model.eval()(images).logits, gradients(model), model.state_dict()

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], num_labels=3
    )
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(4, 3, 32, 32), torch.tensor([0, 2, 1, 2])
    # By default cuDNN rounds a convolution's operands to ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_local(pair, train, model, images, labels, rtol=1e-3, atol=1e-4)


def test_lstm(pair):
    def train(model, tokens):
        embedding, lstm, head = model
        optimizer, state = torch.optim.Adam(model.parameters()), None
        for _ in range(3):
            optimizer.zero_grad()
            hidden, state = lstm(embedding(tokens[:, :-1]), state)
            F.cross_entropy(head(hidden).transpose(1, 2), tokens[:, 1:]).backward()
            optimizer.step()
            state = tuple(part.detach() for part in state)
        with torch.no_grad():
            return lstm(embedding(tokens)), gradients(model), model.state_dict()

    layers = [nn.Embedding(11, 6), nn.LSTM(6, 8, 2, batch_first=True), nn.Linear(8, 11)]
    assert_matches_local(pair, train, nn.ModuleList(layers), torch.randint(11, (3, 7)))
