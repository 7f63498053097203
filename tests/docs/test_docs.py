"""The manual's snippets run, and its links lead somewhere."""

import ast
import codeop
import re

import manual
import numpy
import pytest
import torch
from jupyter_kernels import Kernel, started_manager
from support import ROOT, assert_same, per_rank, run_script

import amonarch
from amonarch import fetch_all, fetch_shard

PAGES = ["tutorial", "random-numbers", "remote-functions", "recording", "debugging", "faults"]
PAGES += ["watching"]
WITH_TESTS_OF_THEIR_OWN = {
    *("simulator", "cuda-without-a-gpu", "checkpoints", "parallelism", "torch-support"),
    *("notebooks", "installing", "global-tensors", "tensor-parallelism", "weights"),
    "services",
    "clusters",  # in tests/cluster
    "sharding-a-model",  # in tests/models
}


def test_no_page_has_code_that_is_not_run():
    pages = {page.stem for page in (ROOT / "docs").glob("*.md") if "```python" in page.read_text()}
    assert pages == {*PAGES, *WITH_TESTS_OF_THEIR_OWN}


@pytest.mark.parametrize("page", PAGES)
async def test_a_pages_snippets_run_in_order(page):
    names = await manual.run(*manual.snippets(page))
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


@pytest.mark.parametrize("name", ["global-tensors", "tensor-parallelism", "services"])
async def test_a_page_prints_what_it_says(name, capsys):
    await manual.run(*manual.snippets(name))
    page = (ROOT / f"docs/{name}.md").read_text()
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))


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


async def test_the_page_on_parallelism():
    async with amonarch.local_mesh(pp=2, dp=2, device="cpu") as mesh:
        values = torch.arange(4.0).view(4, 1)
        x, w = per_rank(mesh.slice(pp=0), values[:2]), per_rank(mesh, values)
        with mesh.activate():
            given = {"amonarch": amonarch, "mesh": mesh, "x": x, "w": w, "grad": w}
            names = await manual.run(*manual.snippets("parallelism"), **given)
        expected = {"y": [0, 1], "z": [0, 1, 0, 1], "total": [1, 1, 5, 5]}
        for name, on_ranks in expected.items():
            assert [value.item() for value in await fetch_all(names[name])] == on_ranks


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
