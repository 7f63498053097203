import codecs
import copy
import re
import subprocess
import sys
from itertools import islice

import pytest
import torch
import train_gpt
from corpus import Corpus, read_text
from gpt import GPT, Config, next_token_loss
from support import ROOT

import amonarch

STEPS = 25


async def test_the_losses_match_one_local_process(pair):
    corpus = Corpus.load()
    model = GPT(Config(len(corpus.alphabet), context=16, width=32))
    local, expected = copy.deepcopy(model), []
    optimizer, scheduler = train_gpt.make_optimizer(local, STEPS)
    for batch in islice(corpus.batches(8, 16), STEPS):
        optimizer.zero_grad()
        loss = next_token_loss(local(batch[:, :-1]), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        expected.append(loss.item())
    losses = [loss async for loss in train_gpt.train(pair, model, corpus.batches(8, 16), STEPS)]
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0] - 1
    prompt = corpus.tokens[None, :4]
    sample = model.generate(amonarch.distribute(prompt, pair), 20, temperature=0)
    assert sample.tolist() == local.generate(prompt, 20, temperature=0).tolist()


def run(*arguments):
    command = [sys.executable, ROOT / "examples/train_gpt.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=110)


def test_the_script_trains_on_a_file_and_ends_with_a_sample(tmp_path):
    (tmp_path / "text").write_text("à bon chat, bon rat. " * 20)
    result = run("--text", tmp_path / "text", "--steps", "40")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert result.returncode == 0 and losses[-1] < losses[0] / 4 and "40/40" in result.stderr
    assert "bon" in result.stdout.partition("A sample:")[2]


def test_a_text_that_is_too_short_is_refused(tmp_path):
    (tmp_path / "text").write_text("")
    result = run("--text", tmp_path / "text")
    assert result.returncode == 2 and "has 0 characters" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes(codecs.encode("déjà\r\nvu “x”\r\n", encoding))
    assert read_text(tmp_path / "text") == "déjà\nvu “x”\n"
