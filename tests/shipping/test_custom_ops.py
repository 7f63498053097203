"""Ops from `torch.library`, wherever they were defined."""

import importlib
import shutil
import subprocess
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from support import Gate, run_script
from torch.utils.checkpoint import checkpoint
from twins import assert_matches_local

import amonarch


def thrice(op):
    return lambda *args: [op(*args) for _ in range(3)]


@pytest.mark.parametrize("with_fake", [True, False])
def test_custom_op_with_autograd(pair, with_fake):
    @torch.library.custom_op("cases::scaled_sin", mutates_args=())
    def scaled_sin(x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) * scale).to(x.device).sin()

    def remember(ctx, inputs, output):
        ctx.x, ctx.scale = inputs

    scaled_sin.register_autograd(
        lambda ctx, grad: (grad * ctx.scale * (ctx.x * ctx.scale).cos(), None),
        setup_context=remember,
    )
    if with_fake:
        scaled_sin.register_fake(lambda x, scale=2.0: torch.empty_like(x))

    def run(x):
        y = scaled_sin(x) + torch.ops.cases.scaled_sin(x, 3.0)
        return y, torch.autograd.grad(y.sum(), x)

    assert_matches_local(pair, thrice(run), torch.randn(2, 3, requires_grad=True))


def test_op_with_a_fake_does_not_block(one, tmp_path):
    @torch.library.custom_op("cases::stretch", mutates_args=())
    def stretch(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x.repeat(int(factor))

    stretch.register_fake(lambda x, factor: x.new_empty(len(x) * int(factor)))
    x = torch.randn(2)
    with Gate(tmp_path) as gate:
        held = gate.hold(amonarch.distribute(x, one))
        results = [stretch(held, 2.0), stretch(held, 3.0)]
    torch.testing.assert_close(amonarch.inspect(results), [x.repeat(2), x.repeat(3)])


def test_mutation(pair):
    @torch.library.custom_op("cases::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
        total += x

    @torch.library.custom_op("cases::swap", mutates_args=["old"])
    def swap(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        before = old.clone()
        old.copy_(new)
        return before

    def run(total, x):
        thrice(accumulate)(total[1], x)
        return swap(total[0], x), total

    assert_matches_local(pair, run, torch.randn(2, 3), torch.randn(3))


def test_shape_that_depends_on_the_data(pair):
    @torch.library.custom_op("cases::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    assert_matches_local(pair, thrice(positives), torch.randn(9))


def test_ops_that_torch_defines_in_python(one):
    def run(x):
        torch.ops.prims.collapse_view(x, 0, 1)[4].add_(1)
        return torch.ops.prims.sin(x)

    assert_matches_local(one, thrice(run), torch.randn(2, 3))


def test_wrong_fake_is_reported(one):
    @torch.library.custom_op("cases::liar", mutates_args=())
    def liar(x: torch.Tensor) -> torch.Tensor:
        return x[1:].clone()

    liar.register_fake(torch.empty_like)
    with pytest.raises(amonarch.RemoteException, match="fake kernel promised"):
        amonarch.inspect(liar(amonarch.distribute(torch.ones(3), one)))


def test_redefinition_leaves_queued_calls_alone(one, tmp_path):
    def define(amount):
        @torch.library.custom_op("cases::shift", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            return x + amount

        shift.register_fake(torch.empty_like)
        return shift

    with Gate(tmp_path) as gate:
        x = gate.hold(amonarch.distribute(torch.zeros(1), one))
        results = [define(amount)(x) for amount in (1, 2)]
        shift = define(3)
        results.append(shift(x))
        shift.register_kernel("cpu", lambda x: x + 4)
        results.append(shift(x))
    assert torch.cat(results).tolist() == [1, 2, 3, 4]


def test_kernel_sees_a_changed_variable(one):
    @torch.library.custom_op("cases::times", mutates_args=())
    def times(x: torch.Tensor) -> torch.Tensor:
        return x * factor

    times.register_fake(torch.empty_like)
    x = amonarch.distribute(torch.ones(1), one)
    factor = 2
    assert times(x).item() == 2
    factor = 3
    assert times(x).item() == 3


def test_library_ops_that_call_each_other(pair):
    library = torch.library.Library("cases", "FRAGMENT")
    library.define("halves(Tensor x) -> Tensor[]")
    for key in ("CPU", "CUDA"):
        library.impl("halves", lambda x: [half.clone() for half in x.chunk(2)], key)
    torch.library.define("cases::fold.sum", "(Tensor x) -> Tensor", lib=library)

    @torch.library.custom_op("cases::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.impl("cases::fold.sum", "default", lib=library)
    def _(x):
        return double(sum(torch.ops.cases.halves(x)))

    assert_matches_local(pair, thrice(torch.ops.cases.fold.sum), torch.randn(6))
    assert_matches_local(pair, thrice(torch.ops.cases.halves), torch.randn(6))


def test_ops_inside_a_remote_function(one):
    @torch.library.custom_op("cases::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    x = amonarch.distribute(torch.tensor([3.0]), one)
    assert amonarch.remote(lambda x: torch.ops.aten.neg(halve(x)))(x).result().item() == -1.5
    with pytest.raises(amonarch.RequiresGrad, match="autograd formula"):
        amonarch.remote(lambda x: halve(x.requires_grad_()))(x).result()


def test_random_kernel_is_seeded(pair):
    @torch.library.custom_op("cases::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    x = amonarch.distribute(torch.ones(8), pair).requires_grad_()
    y = checkpoint(lambda x: x * noise(x.detach()), x, use_reentrant=False)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() != noise(x.detach()).tolist()


def test_kernel_that_cannot_be_sent(one):
    lock = threading.Lock()

    @torch.library.custom_op("cases::locked", mutates_args=())
    def locked(x: torch.Tensor) -> torch.Tensor:
        with lock:
            return x.clone()

    with pytest.raises(amonarch.UsageError, match=r"cases\.locked.*module"):
        locked(amonarch.distribute(torch.ones(1), one))


MODULE = """
    import torch
    {setup}

    @torch.library.custom_op("{name}::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + {amount}
"""


def write_module(directory, name, **parts):
    (directory / f"{name}.py").write_text(textwrap.dedent(MODULE.format(name=name, **parts)))
    importlib.invalidate_caches()


def test_importable_op_need_not_pickle(one, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    setup = "import threading; LOCK = threading.Lock()"
    write_module(tmp_path, "locking_ops", setup=setup, amount="1 + LOCK.locked()")
    assert_matches_local(one, importlib.import_module("locking_ops").shift, torch.randn(3))


def test_kernel_added_to_an_importable_op(one, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_module(tmp_path, "extended_ops", setup="def other(x): return x * 5", amount="1")
    module = importlib.import_module("extended_ops")
    module.shift.register_kernel(sorted({"cpu", one.device.type}), module.other)
    assert_matches_local(one, module.shift, torch.randn(3))


def test_reloaded_module(one, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    x = amonarch.distribute(torch.zeros(1), one)
    write_module(tmp_path, "edited_ops", setup="def amount(): return 1", amount="amount()")
    module = importlib.import_module("edited_ops")
    assert module.shift(x).item() == 1
    write_module(tmp_path, "edited_ops", setup="def amount(): return 20", amount="amount()")
    assert importlib.reload(module).shift(x).item() == 20


def test_ops_from_before_amonarch_was_imported(tmp_path):
    (tmp_path / "early.py").write_text(
        "import torch\n"
        "library = torch.library.Library('from_module', 'DEF')\n"
        "library.define('triple(Tensor x) -> Tensor')\n"
        "library.impl('triple', lambda x: x * 3, 'CPU')\n"
    )
    result = run_script(
        tmp_path,
        """
        import torch, early

        @torch.library.custom_op("script::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        library = torch.library.Library("script", "FRAGMENT")
        library.define("unseen(Tensor x) -> Tensor")
        library.impl("unseen", torch.clone, "CPU")

        import amonarch

        with amonarch.local_mesh(gpu=1, device="cpu") as mesh, mesh.activate():
            print(torch.ops.from_module.triple(double(torch.ones(1))).item())
            try:
                torch.ops.script.unseen(torch.ones(1))
            except amonarch.UsageError as error:
                print("after `import amonarch`" in str(error))
        """,
    )
    assert result.stdout.split() == ["6.0", "True"], result.stderr


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.cpu_only("its kernel reads the tensor on the host")
def test_compiled_library(one, tmp_path):
    source, library = tmp_path / "ops.cpp", tmp_path / "ops.so"
    source.write_text(
        """
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>

        at::Tensor add_first(const at::Tensor& x) { return x.add(*x.const_data_ptr<float>()); }

        TORCH_LIBRARY(compiled_cases, m) { m.def("add_first(Tensor x) -> Tensor"); }
        TORCH_LIBRARY_IMPL(compiled_cases, CompositeExplicitAutograd, m) {
            m.impl("add_first", add_first);
        }
        """
    )
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    torch.ops.load_library(library)
    assert_matches_local(one, thrice(torch.ops.compiled_cases.add_first), torch.randn(3))
