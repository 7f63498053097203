"""Work runs under the settings of torch that the controller had when it was issued."""

import contextlib
import functools
import importlib
import random

import pytest
import torch
import torch.nn.functional as F
from support import Gate, assert_same, eventually
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel

import amonarch
from amonarch import distribute, inspect, remote
from amonarch.torch_compat.settings import PROCESS_WIDE

side = amonarch.Stream("side")


@pytest.fixture(autouse=True)
def settings_put_back():
    before = {name: setting.read() for name, setting in PROCESS_WIDE.items()}
    with backends.__allow_nonbracketed_mutation():  # which importing torch's op database forbids
        yield
        for name, value in before.items():
            PROCESS_WIDE[name].write(value)
        backends.cudnn.enabled = backends.cudnn.enabled  # `write` is for workers, and goes unseen


@contextlib.contextmanager
def changed(setter, value, back):
    setter(value)
    try:
        yield
    finally:
        setter(back)


def deterministic():
    return changed(torch.use_deterministic_algorithms, True, False)


def flushing():
    return changed(torch.set_flush_denormal, True, False)


def repeated_put(mesh):
    """Torch has no deterministic kernel for it."""
    target, index, source = distribute((torch.ones(4), torch.tensor([0, 0]), torch.ones(2)), mesh)
    return lambda: target.clone().put_(index, source)


PRECISIONS = ["none", "ieee", "tf32"]
ATTRIBUTES = {
    "backends.fp32_precision": [*PRECISIONS, "bf16"],
    "backends.cuda.matmul.fp32_precision": PRECISIONS,
    "backends.cudnn.fp32_precision": PRECISIONS,
    "backends.cudnn.conv.fp32_precision": PRECISIONS,
    "backends.cudnn.rnn.fp32_precision": PRECISIONS,
    "backends.mkldnn.matmul.fp32_precision": [*PRECISIONS, "bf16"],
    "backends.mkldnn.conv.fp32_precision": [*PRECISIONS, "bf16"],
    **dict.fromkeys(
        [
            "backends.cuda.matmul.allow_tf32",
            "backends.cuda.matmul.allow_fp16_accumulation",
            "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
            "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
            "backends.cudnn.allow_tf32",
            "backends.cudnn.enabled",
            "backends.cudnn.benchmark",
            "backends.cudnn.deterministic",
            "backends.mkldnn.enabled",
            "backends.mkldnn.deterministic",
            "utils.deterministic.fill_uninitialized_memory",
        ],
        (True, False),
    ),
}
FUNCTIONS = {
    "get_float32_matmul_precision": lambda pick: torch.set_float32_matmul_precision(
        pick(["highest", "high", "medium"])
    ),
    "is_deterministic_algorithms_warn_only_enabled": lambda pick: (
        torch.use_deterministic_algorithms(pick([True, False]), warn_only=pick([True, False]))
    ),
    "backends.cuda.flash_sdp_enabled": lambda pick: backends.cuda.enable_flash_sdp(
        pick([True, False])
    ),
    "backends.mha.get_fastpath_enabled": lambda pick: backends.mha.set_fastpath_enabled(
        pick([True, False])
    ),
    "get_default_dtype": lambda pick: torch.set_default_dtype(pick([torch.float32, torch.float64])),
}


def test_a_function_reads_what_the_controller_does_after_any_changes(one):
    paths = [*ATTRIBUTES, *FUNCTIONS]

    def find(path):
        found = torch
        for name in path.split("."):
            found = getattr(found, name)
        return found

    def read():
        values = {}
        for path in paths:
            with contextlib.suppress(RuntimeError):  # an older switch that a newer one contradicts
                values[path] = find(path)() if callable(find(path)) else find(path)
        return values

    pick, calls = random.Random(0).choice, []
    with one.activate():
        for _ in range(200):
            if (path := pick(paths)) in FUNCTIONS:
                FUNCTIONS[path](pick)
            else:
                owner, _, name = path.rpartition(".")
                setattr(find(owner), name, pick(ATTRIBUTES[path]))
            calls.append((read(), remote(read).call_on_shard_and_fetch()))
    for expected, actual in calls:
        assert {path: actual.result().get(path) for path in expected} == expected


@pytest.mark.cpu_only("only CPUs flush denormals on request")
def test_queued_ops_keep_the_settings_that_they_were_issued_under(pair, tmp_path):
    local = torch.full((3,), 1e-30)
    put, tiny = repeated_put(pair), distribute(local, pair)
    expected, products, allowed, refused = [], [], [], []
    with Gate(tmp_path) as gate:
        gate.hold(tiny)
        for _ in range(5):  # until the controller has a shortcut, and the worker has code
            for context in (flushing, contextlib.nullcontext):
                with context():
                    expected.append(local * 1e-10)
                    products.append(tiny * 1e-10)
            allowed.append(put())
            with deterministic():
                refused.append(put())
    assert [p.tolist() for p in inspect(products, dp=1)] == [e.tolist() for e in expected]
    assert_same(inspect(allowed), [torch.ones(4)] * 5)
    for tensor in refused:
        with pytest.raises(RuntimeError, match="deterministic"):
            inspect(tensor)


def test_a_replay_follows_the_settings_outside_it_and_inside(one):
    def body(x, tiny):
        with flushing():
            flushed = tiny * 1e-10
        return F.scaled_dot_product_attention(x, x, x), flushed, tiny * 1e-10

    local = torch.randn(1, 2, 64, 16), torch.full((3,), 1e-30)
    handles, compiled = distribute(local, one), amonarch.compile(body)
    for backend in [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION] * 5:
        with sdpa_kernel(backend):
            assert all(map(torch.equal, inspect(compiled(*handles)), body(*local)))


def test_streams_take_turns(one):
    puts = [repeated_put(one)]
    with side.activate():
        puts.append(repeated_put(one))
    allowed, refused = [], []
    for _ in range(50):
        allowed.append(puts[0]())
        with side.activate(), deterministic():
            refused.append(puts[1]())
    assert_same(inspect(allowed), [torch.ones(4)] * 50)
    assert all("deterministic" in str(amonarch.ready(each).exception()) for each in refused)


def test_a_function_keeps_its_settings_and_holds_up_only_what_needs_others(one, tmp_path):
    def precision(gate, patience):
        (hold,) = importlib.import_module("amonarch.worker.settings")._claims
        hold.patience = patience  # the shared mesh's `stall_after` is too long to wait for
        gate.wait()
        return torch.get_float32_matmul_precision()

    x = distribute(torch.ones(2, 2), one)
    for patience in (0, 100):
        with Gate(tmp_path, str(patience)) as gate:
            with one.activate(), side.activate():
                seen = remote(precision).call_on_shard_and_fetch(gate, patience)
            eventually(gate.reached)
            with sdpa_kernel(SDPBackend.MATH):
                assert inspect(x @ x).sum() == 8
            with changed(torch.set_float32_matmul_precision, "medium", "highest"):
                assert inspect((x.t() + 1).sum()) == 8
                product = amonarch.ready(x @ x)
            if not patience:
                assert "another stream" in str(product.exception())
        assert seen.result() == "highest"
    assert inspect(product.result()).sum() == 8


def test_what_a_function_sets_stays_unless_the_controller_has_its_own_value(one):
    def swap(value):
        from torch import backends

        before, backends.mkldnn.deterministic = backends.mkldnn.deterministic, value
        return before

    def ask(value):
        with one.activate():
            return remote(swap).call_on_shard_and_fetch(value).result()

    assert [ask(True), ask(True)] == [False, True]
    with changed(functools.partial(setattr, backends.mkldnn, "deterministic"), True, False):
        assert [ask(False), ask(False)] == [True, True]
    assert not ask(False)


def test_settings_reach_a_new_mesh_all_its_threads_and_a_replaced_worker():
    local = torch.full((1 << 17,), 1e-30)
    with deterministic(), amonarch.local_mesh(dp=1, device="cpu", threads=2) as mesh:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="deterministic"):
                inspect(repeated_put(mesh)())
            tiny = distribute(local, mesh)
            with flushing():
                flushed = tiny * 1e-10
            assert not inspect(flushed).any() and inspect(tiny * 1e-10).all()
            with mesh.activate():
                assert remote("os._exit").call_on_shard_and_fetch(1).exception()
            mesh.restart().result()
