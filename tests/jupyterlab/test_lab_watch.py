"""The live view redraws itself in a real front end, after its cell has ended."""

import pathlib

from playwright.sync_api import expect

TESTS = pathlib.Path(__file__).parents[1]


def in_both_themes(notebook, name):
    for theme in ("Dark", "Light"):
        notebook.use_theme(theme)
        notebook.screenshot(f"{name}-{theme.lower()}")


def test_the_view_follows_training_a_pause_and_the_close(lab):
    with lab.notebook() as notebook:
        notebook.run("""
            import asyncio, torch, amonarch
            mesh = await amonarch.local_mesh(dp=2, tp=2, device="cpu")
            model = amonarch.parallelize(torch.nn.Linear(256, 256), mesh, fsdp="dp")
            batch = amonarch.shard(torch.randn(512, 256), mesh, dp=0)
            optimizer = torch.optim.AdamW(model.parameters())
        """)
        notebook.run("""
            async def train():
                while True:
                    optimizer.zero_grad()
                    loss = model(batch).square().mean()
                    loss.backward()
                    optimizer.step()
                    await loss

            training = asyncio.create_task(train())
        """)
        view = notebook.start("mesh.watch()").finish().shows(r"4 busy · live.*Cell In\[2\]:\d")
        expect(view.outputs.locator("table")).to_have_count(1)
        notebook.run("await asyncio.sleep(8)")
        cell = notebook.start("""
            @amonarch.remote
            def audit(weight):
                largest = weight.abs().max()
                breakpoint()
                return largest.item()

            part = amonarch.local(model.weight.detach())
            await audit.call_on_shard_and_fetch(part, shard={"dp": 1})
        """)
        cell.answer("p weight.shape").shows(r"128, 256")
        view.shows(r"1 paused.*Cell In\[5\]:\d · main: audit")
        in_both_themes(notebook, "watch")
        cell.answer("c").finish()
        view.shows("4 busy")
        notebook.run("training.cancel(); await mesh.close()")
        view.shows("the mesh has closed")


def test_the_other_views(notebook):
    """Mostly for its screenshots."""
    notebook.run(f"""
        import sys
        sys.path += [{str(TESTS / "debugger")!r}, {str(TESTS / "helpers")!r}]
        from test_status import large_status
    """)
    assert "253 busy" in notebook.run("large_status()")
    assert "DeviceMesh" in notebook.run("mesh")
    notebook.run("x = amonarch.shard(torch.randn(64, 64), mesh, dp=0); x")
    in_both_themes(notebook, "large")
    notebook.run("await amonarch.show(x.log())")
    notebook.run("with mesh.traffic() as traffic: total = amonarch.fetch(x @ x)\ntraffic")
    assert "Cell In[" in notebook.run("traffic")
    notebook.run("total")
    in_both_themes(notebook, "others")
