"""The example notebooks run from top to bottom, and show what they say they do."""

import re

import nbclient
import nbformat
import pytest
from jupyter_kernels import started_manager
from support import ROOT


def run(name):
    """All that the notebook prints, and its HTML views."""
    notebook = nbformat.read(ROOT / "examples" / name, as_version=4)
    with started_manager() as manager:
        client = nbclient.NotebookClient(notebook, km=manager, timeout=100)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    views = [
        output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())
    ]
    return "".join(output.get("text", "") for output in outputs), views


@pytest.mark.slow
def test_the_tour():
    printed, views = run("tour.ipynb")
    titles = ["DeviceMesh", "Tensor", "Shards", "Status", "Shards"]
    for view, title in zip(views, titles, strict=True):
        assert f"<b>{title}</b>" in view
    assert "cmd/s" in views[3]  # which only a redrawing has
    first, last = map(float, re.search(r"gone from (\S+) to (\S+)", printed).groups())
    assert last < first / 4
    assert "] replica 1 looks at 128 rows" in printed
    assert "of 128 targets are positive" in printed


def test_debugging():
    printed, (before, after) = run("debugging.ipynb")
    assert "1 with NaN" in before and "with NaN" not in after
    assert "aten.div.Tensor made a NaN" in printed
    assert "if shares.isnan().any():" in printed
    assert "empty rows: [5]" in printed
    assert "(5, tensor([nan, nan, nan]" in printed
    assert "in shrink" in printed
    assert "rank 3 (dp=1, tp=1) failed: KeyboardInterrupt" in printed
