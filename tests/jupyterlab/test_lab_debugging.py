"""Breakpoints and errors, as JupyterLab shows them."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.usefixtures("functions")


@pytest.fixture(scope="module")
def functions(notebook):
    notebook.run("""
        @amonarch.remote(propagate=torch.clone)
        def shift(x):
            offset = 5
            breakpoint()
            return x + 10 // offset

        @amonarch.remote(propagate=torch.clone)
        def broken(x):
            secret = 41
            raise ValueError("<b>no good</b>")

        one = mesh(dp=1)

        async def shifted():
            return int(await amonarch.fetch_shard(shift(one.rank())))

        async def until_paused():
            while not mesh.debugger.sessions:
                await asyncio.sleep(0.05)
    """)


@pytest.fixture(autouse=True)
def no_box_is_left(notebook):
    yield
    expect(notebook.input_boxes).to_have_count(0)
    assert notebook.run("len(mesh.debugger.sessions)") == "0"


def notices(notebook):
    return notebook.page.locator(".jp-OutputArea-output", has_text="For a prompt, run")


def test_the_cell_that_waits_has_the_prompt(notebook):
    cell = notebook.start("print('got', await shifted())")
    cell.answer("p offset * 100").shows(r"> Cell In\[2\]\(5\)shift.*500")
    notebook.screenshot("prompt")
    assert "got 2" in cell.answer("c").finish().text


def test_a_pause_in_a_background_task_is_announced_once(notebook):
    before = notices(notebook).count()
    sources = "task = asyncio.create_task(shifted()); await until_paused()", "time.sleep(2)"
    others = "await asyncio.sleep(1)", "await mesh(dp=0).rank()", "1 + 1"
    for source in (*sources, *others):
        assert "Pdb" not in notebook.run(source)
    expect(notices(notebook)).to_have_count(before + 1)
    assert "paused in shift at Cell In[2]:5" in notices(notebook).last.inner_text()
    notebook.screenshot("background")
    notebook.start("await mesh.debugger.console()").answer("offset = 2", "c").finish()
    assert notebook.run("await task") == "5"


@pytest.mark.parametrize(
    "wait",
    [
        "await task",
        "(await asyncio.gather(asyncio.sleep(0), asyncio.wait_for(task, 60)))[1]",
        "await asyncio.to_thread((one.rank() + 2).item)",
    ],
)
def test_a_cell_that_waits_through_something_else_has_the_prompt(notebook, wait):
    notebook.run("task = asyncio.create_task(shifted()); await until_paused()")
    assert notebook.start(wait).answer("c").finish().text.endswith("\n2")


def test_a_background_task_that_blocks_the_kernel_prompts_in_the_latest_cell(notebook):
    cell = notebook.start("""
        async def block():
            await asyncio.sleep(0.5)
            return shift(one.rank()).item()

        task = asyncio.create_task(block())
    """)
    cell.finish().answer("c")
    assert notebook.run("await task") == "2"


@pytest.mark.parametrize("wait", ["y.item()", "await y"])
def test_an_interrupt_closes_the_box_and_keeps_the_output(notebook, wait):
    cell = notebook.start(f"print('step 1'); y = shift(one.rank()); {wait}")
    expect(cell.input_box).to_be_visible()
    notebook.interrupt()
    assert "amonarch/" not in cell.finish().shows("step 1.*(Interrupt|Cancelled)").text
    expect(notebook.input_boxes).to_have_count(0)
    notebook.screenshot("interrupted")
    assert notebook.start("y.item()").answer("c").finish().text.endswith("\n2")


def test_a_wait_that_ends_by_itself_closes_the_box(notebook):
    cell = notebook.start("""
        task = asyncio.create_task(shifted())
        await until_paused()
        await asyncio.wait([task], timeout=3);
    """)
    expect(cell.input_box).to_be_visible()
    cell.finish()
    assert notebook.run("await mesh.debugger.resume_all(); await task") == "2"


@pytest.mark.parametrize("wait", ["await broken(one.rank())", "broken(one.rank()).item()"])
def test_an_error_shows_only_the_users_frames_and_debug_enters_the_workers(notebook, wait):
    text = notebook.attempt(wait).text
    assert "Cell In[2], line 10, in broken" in text and "ValueError: <b>no good</b>" in text
    assert "amonarch/" not in text and "ipykernel_" not in text
    cell = notebook.start("%debug").answer("p secret + 1").shows("post-mortem.*42")
    notebook.screenshot("debug")
    assert not cell.answer("q").finish().failed


def test_post_mortem_opens_by_itself_and_an_op_has_the_controllers_frame(notebook):
    cell = notebook.start("mesh.debugger.post_mortem = True; await broken(one.rank())")
    cell.answer("p secret + 1").shows("42").answer("c").finish()
    notebook.attempt("""
        mesh.debugger.post_mortem = False
        with mesh.detect_nan():
            x = mesh.rank() - 1.0
            await x.sqrt()
    """).shows(r"FloatingPointError: aten.sqrt.*Cell In\[\d+\], line 4")
    cell = notebook.start("%debug").shows("controller's frame instead")
    cell.answer("amonarch.show(x)").shows(r"tensor\(-1.\)")
    notebook.screenshot("nan")
    cell.answer("q").finish()


def test_the_status_shows_a_failure_that_a_background_task_took_with_it(notebook):
    notebook.run("""
        async def train():
            await broken(mesh(dp=0).rank())

        task = asyncio.create_task(train())
        await asyncio.wait([task]);
    """)
    assert "rank 0 failed: ValueError: <b>no good</b>, issued at Cell In[" in notebook.run(
        "await mesh.status()"
    )
    notebook.screenshot("status")
