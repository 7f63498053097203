"""Editing a module that a remote function uses."""

import importlib
import sys

import pytest
import torch

from amonarch import compile, distribute, remote


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source):
        # Python trusts a cached compilation if the source has the same size and second.
        path = tmp_path / f"{name}.py"
        path.write_text(source + "#" * (path.stat().st_size if path.exists() else 0))
        importlib.invalidate_caches()

    return write


def run(mesh, function):
    with mesh.activate():
        return remote(function).call_on_all_and_fetch().result()


def test_the_new_code_runs_after_a_reload(pair, write):
    write("edited_helper", "def base(): return 10\n")
    write("edited", "import edited_helper\ndef answer(): return edited_helper.base() + 1\n")
    edited = importlib.import_module("edited")
    assert run(pair, edited.answer) == run(pair, "edited.answer") == [11, 11]
    write("edited", "import edited_helper\ndef answer(): return edited_helper.base() + 2\n")
    assert run(pair, edited.answer) == [11, 11]
    importlib.reload(edited)
    assert run(pair, edited.answer) == run(pair, "edited.answer") == [12, 12]
    write("edited_helper", "def base(): return 20\n")
    importlib.reload(edited.edited_helper)
    assert run(pair, edited.answer) == [22, 22]
    write("edited", "def answer(): return 3\n")
    del sys.modules["edited"]
    assert run(pair, importlib.import_module("edited").answer) == [3, 3]


def test_a_compiled_function_is_recorded_again_after_a_reload(one, write):
    write("layer", "def scale(x): return x * 2\n")
    layer = importlib.import_module("layer")
    old, x = layer.scale, distribute(torch.ones(()), one)
    step = compile(lambda x: old(x))
    assert [step(x).item() for _ in range(4)] == [2] * 4
    write("layer", "def scale(x): return x * 3\n")
    old.__code__ = importlib.reload(layer).scale.__code__  # as `%autoreload` does
    assert [step(x).item() for _ in range(4)] == [3] * 4


def test_a_reload_that_fails_on_a_worker_fails_the_calls_that_use_the_module(one, write):
    write("fragile", "def answer(): return 1\n")
    fragile = importlib.import_module("fragile")
    assert run(one, fragile.answer) == [1]
    write("fragile", "import os\nassert 'RANK' not in os.environ\ndef answer(): return 2\n")
    importlib.reload(fragile)
    write("leaning", "import fragile\ndef answer(): return fragile.answer()\n")
    leaning = importlib.import_module("leaning")
    for function in (fragile.answer, "fragile.answer", leaning.answer, lambda: fragile.answer()):
        with pytest.raises(ImportError, match=r"could not reload fragile \(AssertionError"):
            run(one, function)
    assert run(one, lambda: 5) == [5]
    write("fragile", "def answer(): return 3\n")
    importlib.reload(fragile)
    assert run(one, leaning.answer) == [3]


def test_changes_outlive_a_reload_as_they_do_here(one, write):
    write("reread", "OPTIONS, SCALE = {'a': [1]}, 1\ndef read(): return OPTIONS, SCALE, EXTRA\n")
    write("holder", "from reread import OPTIONS\ndef read(): return OPTIONS\n")
    reread, holder = map(importlib.import_module, ["reread", "holder"])
    assert run(one, holder.read) == [{"a": [1]}]
    reread.SCALE, reread.EXTRA = 2, [2]
    importlib.reload(reread)
    holder.OPTIONS["b"] = 3
    assert run(one, holder.read) == [holder.read()] and run(one, reread.read) == [reread.read()]
