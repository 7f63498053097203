"""`examples/serve.py`, with a tiny model and real HTTP clients."""

import http.client
import re
import signal
import socket

import pytest
import torch
from support import ROOT, start_script

pytestmark = pytest.mark.slow


def save_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(32)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    torch.manual_seed(0)
    sizes = {"n_positions": 100_000, "n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32}
    ends = {"bos_token_id": None, "eos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(initializer_range=1.0, **sizes, **ends)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ids = model.generate(torch.tensor([[1, 2]]), max_new_tokens=6, do_sample=False)
    return tokenizer.decode(ids[0, 2:])


def test_clients_do_not_harm_each_other(tmp_path):
    expected = save_model(tmp_path)
    arguments = ["serve.py", f"--model={tmp_path}", "--port=0", "--streams=1", "--device=cpu"]
    source = f"""
        import runpy, sys
        sys.argv = {arguments!r}
        runpy.run_path({str(ROOT / "examples/serve.py")!r}, run_name="__main__")
    """

    def logged(pattern):
        for line in server.stdout:
            if found := re.search(pattern, line):
                return int(found[1])
        raise AssertionError(server.stderr.read())

    def get(query):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", query)
        return connection.getresponse()

    with start_script(tmp_path, source) as server:
        try:
            port = logged(r"serving http://127.0.0.1:(\d+)")
            with get("/generate?prompt=w3&max_tokens=99000") as long:
                assert long.read(2).startswith(b"w")
                for bad in ("", "prompt=w1&max_tokens=100000", "prompt=w1&seed=x", "shard=1"):
                    with get(f"/generate?{bad}") as refused:
                        assert refused.status == 400 and b"BadRequest" in refused.read()
                with socket.create_connection(("127.0.0.1", port)) as garbage:
                    garbage.sendall(b"\xff\r\n\r\n")
                    assert garbage.recv(100).startswith(b"HTTP/1.1 400")
                with get("/generate?prompt=w1+w2&max_tokens=6") as short:
                    assert short.read().decode() == expected
                assert logged(r"(\d+) tokens: done") == 6
                assert long.read(20)
            assert logged(r"(\d+) tokens: the client hung up") < 99000
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
            assert not re.search("Traceback|deprecated", server.stderr.read())
        finally:
            server.kill()
