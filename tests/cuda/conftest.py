"""These tests run on the null CUDA runtime, through `make test-cuda`."""

import pytest

import amonarch


@pytest.fixture(scope="session")
def shared_mesh():
    with amonarch.local_mesh(gpu=8, device="cuda", threads=1) as mesh:
        yield mesh


@pytest.fixture
def eight(shared_mesh):
    """gpu=8."""
    return shared_mesh


@pytest.fixture
def two(eight):
    """gpu=2."""
    return eight.slice(gpu=slice(2))


@pytest.fixture
def one(eight):
    """A single rank."""
    return eight.slice(gpu=0)
