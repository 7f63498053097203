"""The manual's snippets run, and its links lead somewhere."""

import ast
import codeop
import doctest
import re

import manual
import numpy
import pytest
import torch
from jupyter_kernels import Kernel, started_manager
from support import ROOT, assert_same, run_script
from torch import nn

import amonarch
from amonarch import fetch_shard

PAGES = [
    *("tutorial", "global-tensors", "tensor-parallelism", "recording", "debugging", "faults"),
    *("parallelism", "remote-functions", "random-numbers", "watching", "hosting"),
]
WITH_TESTS_OF_THEIR_OWN = {
    *("simulator", "cuda-without-a-gpu", "checkpoints", "torch-support"),
    *("notebooks", "installing", "weights", "services"),
    "clusters",  # in tests/cluster
    "sharding-a-model",  # in tests/models
}


def test_no_page_has_code_that_is_not_run():
    pages = {page.stem for page in (ROOT / "docs").glob("*.md") if "```python" in page.read_text()}
    assert pages == {*PAGES, *WITH_TESTS_OF_THEIR_OWN}


def assert_prints_what_it_says(page, printed):
    """A `text` block right after a snippet is its output, in which `...` matches anything."""
    outputs = re.findall(r"^```\n\n```text\n(.*?)^(?=```)", (ROOT / page).read_text(), re.S | re.M)
    said = "".join(outputs)
    if not doctest.OutputChecker().check_output(said, printed, doctest.ELLIPSIS):
        assert printed == said


def test_the_readmes_program_prints_what_one_process_would(tmp_path):
    result = run_script(tmp_path, *manual.snippets("README"))
    assert_prints_what_it_says("README.md", result.stdout + result.stderr)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        x = torch.randn(15, 8)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert result.stdout == f"loss {loss.item():.3f}\n"


@pytest.mark.parametrize("page", PAGES)
async def test_a_pages_snippets_print_what_it_says(page, capsys):
    names = await manual.run(*manual.snippets(page))
    if page != "watching":  # Its table of memory and process ids differs in every run.
        assert_prints_what_it_says(f"docs/{page}.md", capsys.readouterr().out)
    with pytest.raises(amonarch.MeshClosed):
        names["mesh"].status()


@pytest.mark.parametrize("page", ["simulator", "cuda-without-a-gpu"])
async def test_the_pages_that_need_no_gpu(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    await manual.run(*manual.snippets(page))
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_a_page_can_be_pasted_at_pythons_prompt(page):
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    typed = []
    for line in "\n".join(manual.snippets(page)).split("\n"):
        typed.append(line)
        if compiler("\n".join(typed)) is not None:
            typed.clear()
    assert not typed


async def test_the_page_on_services(capsys):
    await manual.run(*manual.snippets("services"))
    assert_prints_what_it_says("docs/services.md", capsys.readouterr().out)


def test_the_page_on_installing(tmp_path):
    (tmp_path / "test_mine.py").write_text(*manual.snippets("installing"))
    result = run_script(tmp_path, "import pytest; pytest.main(['test_mine.py'])", cwd=tmp_path)
    assert "1 passed" in result.stdout


async def test_the_page_on_checkpoints(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = amonarch.distribute(torch.nn.Linear(2, 2), pair)
    optimizer = torch.optim.AdamW(model.parameters())
    model.weight.sum().backward()
    optimizer.step()
    given = {"model": model, "optimizer": optimizer, "step": 7, "mesh": pair}
    names = await manual.run(*manual.snippets("checkpoints"), amonarch=amonarch, **given)
    assert names["step"] == 7
    stored = await amonarch.load("runs/latest", pair)
    assert_same(await fetch_shard(stored["model"]), await fetch_shard(model.state_dict()))


async def test_the_page_on_custom_ops(one):
    given = {"torch": torch, "numpy": numpy, "mesh": one}
    names = await manual.run(*manual.snippets("torch-support"), **given)
    torch.testing.assert_close(await fetch_shard(names["y"]), torch.linspace(-1, 1, 5).sinc())


def test_the_page_on_notebooks():
    set_up, showing, remote_cell = manual.snippets("notebooks")
    with started_manager() as manager:
        kernel = Kernel(manager)
        kernel.run("import torch, amonarch\n%load_ext amonarch")
        kernel.run(set_up)
        kernel.run("tp = mesh.rank('tp'); grad = torch.tensor([1.0, -3.0]) * tp / tp")
        kernel.run(showing)
        assert kernel.value("suspects") == [{"dp": 0, "tp": 0}]
        assert "[dp=0, tp=1] tensor(-3." in kernel.run(remote_cell).stdout
        kernel.client.stop_channels()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = list((ROOT / "docs").glob("*.md"))
    for page in (ROOT / "README.md", *pages):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {name}#{anchor}"
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in pages)


def test_the_page_of_errors_has_every_error():
    page = (ROOT / "docs/errors.md").read_text()
    for name in amonarch.__all__:
        kind = getattr(amonarch, name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert f"`{name}`" in page and getattr(kind, "code", "") in page
