"""Breakpoints and errors, as JupyterLab shows them."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def functions(notebook):
    notebook.run("""
        @amonarch.remote(propagate=torch.clone)
        def shift(x):
            offset = 5
            breakpoint()
            return x + 10 // offset
    """)


def test_the_cell_that_waits_has_the_prompt(notebook):
    cell = notebook.start("print('got', await amonarch.fetch_shard(shift(mesh(dp=1).rank())))")
    cell.answer("p offset * 100").shows("500")
    notebook.screenshot("prompt")
    assert "got tensor(2)" in cell.answer("c").finish().text
    assert notebook.input_boxes.count() == 0
