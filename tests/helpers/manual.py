"""The code in the manual's pages."""

import ast
import inspect
import re

from support import ROOT


def snippets(page):
    """`page` is a name in `docs/`, or `README`."""
    path = ROOT / ("README.md" if page == "README" else f"docs/{page}.md")
    found = re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    assert found, f"{page} has no code"
    return found


async def run(*sources, **given):
    """Runs them in order, as cells of one notebook, and returns its variables."""
    names = {"__name__": "__main__", **given}
    running = eval(
        compile("\n".join(sources), "manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names
    )
    if inspect.iscoroutine(running):
        await running
    return names
