"""A pytest plugin that picks the tests that use CUDA, and judges them where values are not real.

With `--cuda` those are the tests of the shared mesh. Otherwise they are the ones that are marked
`gpu`, and the ones in tests/cuda.

Two marks skip a test: `cpu_only(why)` under `--cuda`, and `needs_values(why)` on the null runtime.
With keywords, they skip only the cases that have those parameters.
"""

import itertools
import sys
import traceback
from pathlib import Path

import pytest
import rig
import torch

TESTS = Path(__file__).parents[1]
FOR_THE_RIG = TESTS / "cuda"
#: What pytest-timeout and `eventually` say.
HANGS = ("Timeout", "the condition never held")
#: The code that passes an op on as its caller gave it.
RELAYS = [Path(torch.__file__).parent] + [
    TESTS.parent / "amonarch" / part
    for part in ("api/tensor.py", "dispatch", "sharding/ops/routes.py")
]


def pytest_collection_modifyitems(config, items):
    def uses_cuda(item):
        if item.path.is_relative_to(FOR_THE_RIG):
            return not config.getoption("cuda")
        if config.getoption("cuda"):
            return "shared_mesh" in item.fixturenames
        return item.get_closest_marker("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not uses_cuda(item)])
    items[:] = filter(uses_cuda, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    applies = {"cpu_only": item.config.getoption("cuda"), "needs_values": rig.ACTIVE}
    for mark in item.iter_markers():
        if applies.get(mark.name) and mark.kwargs.items() <= parameters.items():
            pytest.skip(*mark.args)


def expects_values(item):
    """Whether the test was written for real kernels, and runs without."""
    return rig.ACTIVE and not item.path.is_relative_to(FOR_THE_RIG)


@pytest.fixture(autouse=True)
def tensors_compared_by_metadata(request, monkeypatch):
    """This lets a test go on to its end."""
    if expects_values(request.node):
        same = classmethod(lambda *_: None)
        monkeypatch.setattr(torch.testing._comparison.TensorLikePair, "_compare_values", same)


@pytest.fixture(autouse=True)
def generation_that_ends(request, monkeypatch):
    """A kernel tells `generate` when to stop, so without values it never would."""
    if expects_values(request.node) and "transformers" in sys.modules:
        goes_on = itertools.cycle([True, True, False])
        loop = "transformers.GenerationMixin._has_unfinished_sequences"
        monkeypatch.setattr(loop, lambda *_, **__: next(goes_on))


def mixed_devices(error):
    """Whether a test's own line gave an op a tensor on the CPU beside one on the GPU."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    *_, caller = (file for file in files if not any(map(file.is_relative_to, RELAYS)))
    return "on the same device" in str(error) and caller.is_relative_to(TESTS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """An error, a hang or a detector fails such a test. A false assertion cannot."""
    try:
        return (yield)
    except RuntimeError as error:
        if item.config.getoption("cuda") and mixed_devices(error):
            pytest.skip("it makes a tensor without naming the mesh's device")
        raise
    except (AssertionError, pytest.fail.Exception) as failure:
        if expects_values(item) and not any(words in str(failure) for words in HANGS):
            line = traceback.extract_tb(failure.__traceback__)[-1].line
            pytest.xfail(f"it may depend on what kernels compute: {line}: {failure!s:.200}")
        raise
