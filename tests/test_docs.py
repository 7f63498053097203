"""The manual's snippets run, and its links lead somewhere."""

import ast
import inspect
import re

import pytest
from support import ROOT, run_script

import amonarch

PAGES = ["tutorial", "random-numbers", "remote-functions", "recording", "debugging", "faults"]


def snippets(path):
    return "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PAGES)
async def test_a_pages_snippets_run_in_order(page):
    source, names = snippets(ROOT / f"docs/{page}.md"), {"__name__": "__main__"}
    running = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert inspect.iscoroutine(running)
    await running
    with pytest.raises(amonarch.MeshClosed):
        names["mesh"].status()


def test_the_readmes_program_runs_as_a_script(tmp_path):
    result = run_script(tmp_path, snippets(ROOT / "README.md"))
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.startswith("tensor(")


def test_links_lead_to_files_and_the_readme_lists_every_page():
    pages = list((ROOT / "docs").glob("*.md"))
    for page in (ROOT / "README.md", *pages):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in pages)


def test_the_page_of_errors_has_every_error():
    page = (ROOT / "docs/errors.md").read_text()
    for name in amonarch.__all__:
        kind = getattr(amonarch, name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert f"`{name}`" in page and getattr(kind, "code", "") in page
