import codecs
import copy
import gzip
import os
import re
import subprocess
import sys
import unicodedata
from itertools import islice

import pytest
import torch
import train_gpt
from support import ROOT

import amonarch
from amonarch import cli
from amonarch.demo.corpus import Corpus, read_text
from amonarch.demo.gpt import GPT, Config, next_token_loss

STEPS = 25


async def test_the_losses_match_one_local_process(pair):
    corpus = Corpus.load()
    model = GPT(Config(len(corpus.alphabet), context=16, width=32))
    local, expected = copy.deepcopy(model), []
    optimizer, scheduler = train_gpt.make_optimizer(local, STEPS)
    for batch in islice(corpus.batches(7, 16), STEPS):
        optimizer.zero_grad()
        loss = next_token_loss(local(batch[:, :-1]), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        expected.append(loss.item())
    losses = [loss async for loss in train_gpt.train(pair, model, corpus.batches(7, 16), STEPS)]
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0] - 1
    prompt = corpus.tokens[None, :4]
    sample = model.generate(amonarch.distribute(prompt, pair), 20, temperature=0)
    assert sample.tolist() == local.generate(prompt, 20, temperature=0).tolist()


def run(*arguments):
    command = [sys.executable, ROOT / "examples/train_gpt.py", *arguments]
    ascii_terminal = os.environ | {"PYTHONIOENCODING": "ascii"}
    return subprocess.run(command, env=ascii_terminal, capture_output=True, text=True, timeout=110)


@pytest.mark.slow
def test_the_script_trains_on_a_file_and_ends_with_a_sample(tmp_path):
    (tmp_path / "text").write_text("à bon chat, bon rat. " * 20)
    result = run("--text", tmp_path / "text", "--steps", "40")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert result.returncode == 0 and losses[-1] < losses[0] / 4 and "40/40" in result.stderr
    assert "bon" in result.stdout.partition("A sample:")[2]


@pytest.mark.cpu_only("on CUDA an index out of range ends the worker")
def test_a_failure_in_the_demos_model_names_the_models_line(one):
    model = amonarch.distribute(GPT(Config(vocabulary=3)), one)
    logits = model(amonarch.distribute(torch.tensor([[3]]), one))
    with pytest.raises(amonarch.RemoteException, match=r"self\.tokens\(tokens\)"):
        amonarch.inspect(logits)


TEXT = "déjà\nvu, à côté\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "encoding", "expected"),
    [
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), None, TEXT),
        (unicodedata.normalize("NFD", TEXT).encode(), None, TEXT),
        (TEXT.encode("utf-8-sig") * 2 + b"\x1a", None, TEXT * 2),
        (TEXT.encode("utf-16-le"), "utf-16-le", TEXT),
        ("¿qué pasó, niño?".encode("latin-1"), None, "¿qué pasó, niño?"),
        (("word " * 9999 + "€").encode("cp1252"), None, "word " * 9999 + "€"),
        (b"# coding: koi8-r\n\x81\xe9", None, "# coding: koi8-r\n\x81é"),
        ("привет".encode("cp1251"), "cp1251", "привет"),
    ],
    ids=lambda _: "",
)
def test_rarer_forms_of_text_read_the_same(tmp_path, data, encoding, expected):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text", encoding) == expected


def test_a_guessed_encoding_is_announced(tmp_path, caplog):
    (tmp_path / "text").write_bytes("a\n“x”".encode("cp1252"))
    assert read_text(tmp_path / "text") == "a\n“x”"
    assert "0x93 on line 2), so it is read as cp1252" in caplog.text


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", [], "is empty"),
        (codecs.BOM_UTF8 + b" \r\n" * 99, [], "is empty"),
        (b"x" * 64, [], "too short: it has 64 characters"),
        (gzip.compress(b"x" * 99, mtime=0), [], "If it is compressed"),
        (TEXT.encode("utf-16-le"), [], "pass --encoding utf-16-le"),
        (TEXT.encode("utf-16")[:-1], [], "not valid utf-16"),
        (TEXT.encode() + b"\xe9", [], "on line 3), though most of it is"),
        (b"x" * 99, ["--encoding", "zip"], "'zip' is no text encoding"),
        (b"x" * 99, ["--steps", "0"], "at least 1"),
        (None, [], "No such file"),
    ],
)
def test_text_that_cannot_be_trained_on_is_refused(tmp_path, capsys, data, flags, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit) as exited:
        cli.main(["demo", "--text", str(tmp_path / "text"), *flags])
    assert exited.value.code == 2 and message in capsys.readouterr().err
