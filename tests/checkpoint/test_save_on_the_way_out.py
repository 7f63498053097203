"""An exception that ends a mesh lets its saves finish, but does not wait on stuck workers."""

import pytest
from support import run_script


@pytest.mark.slow
def test_saves_are_seen_through_unless_workers_stall_or_ctrl_c_comes(tmp_path):
    result = run_script(
        tmp_path,
        """
        import asyncio, contextlib, logging, os, signal, threading, anyio, torch, amonarch
        from amonarch.checkpoint import leaving

        leaving._POLL = 0.05

        class WhenFinishing(logging.Handler):
            act = None

            def emit(self, record):
                if "finishing the save" in record.getMessage():
                    self.act and self.act()
                elif "the save to" in record.getMessage():
                    print(record.getMessage().splitlines()[0].replace(os.getcwd(), ""))

        logging.getLogger("amonarch").addHandler(finishing := WhenFinishing())

        def held(mesh, gate):
            def wait(x):
                while not os.path.exists(gate):
                    threading.Event().wait(0.01)
                return x.clone()

            return amonarch.remote(wait, propagate=torch.clone)(mesh.rank())

        async def cancelled():
            finishing.act = lambda: open("gate", "w").close()
            with anyio.CancelScope() as scope:
                async with amonarch.local_mesh(n=2, device="cpu") as mesh:
                    lost = mesh.slice(n=1)
                    amonarch.save(held(mesh.slice(n=0), "gate"), "cancelled")
                    amonarch.save(held(lost, "never"), "lost")
                    os.kill(mesh.status().result()[1].pid, signal.SIGKILL)
                    scope.cancel()
                    await anyio.sleep_forever()

        async def interrupted():
            finishing.act = lambda: os.kill(os.getpid(), signal.SIGINT)
            async with amonarch.local_mesh(n=1, device="cpu", stall_after=1000) as mesh:
                amonarch.save(held(mesh, "never"), "interrupted")
                raise KeyError

        asyncio.run(cancelled())
        try:
            asyncio.run(interrupted())
        except KeyboardInterrupt:
            print("interrupted")

        finishing.act = None
        mesh = amonarch.local_mesh(n=1, device="cpu", stall_after=1).__enter__()
        amonarch.save(mesh.rank(), "first").result()  # which pays for imports and groups
        amonarch.save(mesh.rank() + 5, "unclosed")
        amonarch.save(held(mesh, "never"), "stuck")
        raise KeyError("the script's own")
        """,
        cwd=tmp_path,
    )
    assert "the script's own" in result.stderr, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 3 and lines[1] == "interrupted", result.stdout
    assert "the save to /lost failed: rank 1" in lines[0]
    assert "gave up the save to /stuck" in lines[2]
    committed = {file.parent.name for file in tmp_path.glob("*/manifest.json")}
    assert committed == {"cancelled", "first", "unclosed"}
