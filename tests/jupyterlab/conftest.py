"""`make test-notebooks` runs these. A bare kernel hides what only a real front end does."""

import pytest
from lab import started_lab


@pytest.fixture(scope="session")
def lab():
    with started_lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def notebook(lab):
    """One kernel for each file of tests, with `mesh` on two CPU workers."""
    with lab.notebook() as notebook:
        notebook.run("""
            import asyncio, time, torch, amonarch
            mesh = await amonarch.local_mesh(dp=2, device="cpu")
        """)
        yield notebook
