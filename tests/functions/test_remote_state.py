"""What a remote function sees of the controller: variables, gradients and generators."""

import dataclasses
import importlib
import itertools
import random
import sys
import textwrap

import numpy
import pytest
import torch
from support import Gate, assert_same, call_on_all, eventually, fail_on, run_script

import amonarch
from amonarch import OpaqueRef, distribute, inspect, remote

_numbers = itertools.count()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes modules into a new package, and imports them."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"project_{next(_numbers)}"
    (tmp_path / name).mkdir()

    def write(**sources):
        for module, source in sources.items():
            (tmp_path / name / f"{module}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return [importlib.import_module(f"{name}.{module}") for module in sources]

    return write


def run(mesh, function, *args):
    return call_on_all(mesh, function, *args)[0]


CONFIG = """
    import dataclasses, threading

    SCALE = 1
    OPTIONS = {"depth": [1]}
    GUARDED = {"lock": threading.Lock(), "scale": 1}

    @dataclasses.dataclass
    class Training:
        scale: int = 1

    class Locked:
        def __init__(self):
            self.lock, self.scale = threading.Lock(), 1

    TRAINING, LOCKED = Training(), Locked()

    class Defaults:
        scale = 1

    def act(x=1):
        return x
"""
MODEL = """
    import functools, torch
    from . import config

    def bare(function):
        return lambda: function()

    def helper(): return config.SCALE
    def through_helper(): return helper()
    def by_getattr(): return getattr(config, "SCA" + "le".upper())
    def by_import():
        from .config import SCALE
        return SCALE
    @torch.no_grad()
    def decorated(): return config.SCALE
    @bare
    def decorated_without_wraps(): return config.SCALE
    @functools.lru_cache(maxsize=0)
    def cached(): return config.SCALE
    REGISTRY = {"a": helper}
    def through_registry(): return REGISTRY["a"]()
    def through_decorators(): return min(decorated(), decorated_without_wraps(), cached())

    class Layer(torch.nn.Module):
        @property
        def scale(self): return config.SCALE
        def forward(self): return self.scale
    class Child(config.Defaults): pass

    def through_class(): return Layer()()
    def everything():
        values = config.OPTIONS["depth"][0], config.GUARDED["scale"], config.TRAINING.scale
        return (*values, config.LOCKED.scale, Child().scale, config.act())
"""


def test_a_function_sees_a_modules_values_as_they_are_at_its_call(one, package, tmp_path):
    config, model = package(config=CONFIG, model=MODEL)
    readers = [
        *(model.through_helper, model.by_getattr, model.by_import, model.through_registry),
        *(model.decorated, model.decorated_without_wraps, model.cached, model.through_decorators),
        *(model.through_class, model.Layer(), f"{model.__name__}.helper", lambda: config.SCALE),
    ]
    futures = []
    with Gate(tmp_path) as gate, one.activate():
        gate.hold(torch.ones(1))
        for config.SCALE, reader in enumerate(readers, start=2):
            futures.append(remote(reader)())
    assert [future.result() for future in futures] == list(range(2, 2 + len(readers)))


def test_changes_inside_values_and_classes_arrive(one, package):
    config, model = package(config=CONFIG, model=MODEL)
    for value in (2, 3, 1):
        config.OPTIONS["depth"][0] = config.GUARDED["scale"] = config.Defaults.scale = value
        config.TRAINING.scale = config.LOCKED.scale = value
        config.act.__defaults__ = (value,)
        assert run(one, model.everything) == model.everything() == (value,) * 6


def test_patches_arrive_and_are_undone(one, package, monkeypatch):
    config, model = package(config=CONFIG, model=MODEL)
    extra = lambda: getattr(config, "EXTRA", None)  # noqa: E731
    with monkeypatch.context() as patch:
        patch.setattr(config, "act", lambda: 7)
        patch.setattr(model.Child, "scale", 8, raising=False)
        patch.setattr(config, "EXTRA", torch.arange(2), raising=False)
        assert run(one, model.everything)[-2:] == (8, 7)
        assert run(one, extra).tolist() == [0, 1]
    assert run(one, model.everything) == (1,) * 6 and run(one, extra) is None


def test_state_that_the_controller_never_changed_survives(pair, package):
    state, user = package(
        state="""
            import os, random
            RANK = int(os.environ.get("RANK", 0))
            SEED = 10 + RANK
            STEP, CALLS, LOG, UNSET = 1, 0, [], object()
            RNG = random.Random(0)
            def count(mark=UNSET):
                global CALLS
                CALLS += STEP
                LOG.append(mark is UNSET)
                return CALLS
        """,
        user="""
            from .state import LOG, RNG, SEED
            def log(): return LOG
            def seed(): return SEED
            def draw(): return RNG.random()
        """,
    )
    assert [run(pair, state.count) for _ in range(2)] == [1, 2]
    state.STEP = 10
    assert run(pair, state.count) == 12 and run(pair, user.log) == [True] * 3
    state.CALLS, state.LOG = 100, []
    assert run(pair, state.count) == 110 and run(pair, lambda: state.LOG) == [True]
    assert call_on_all(pair, user.seed) == [10, 12]
    user.SEED = 5
    assert call_on_all(pair, user.seed) == [5, 5]
    local = random.Random(0)
    expected = [local.random(), local.random()]
    for _ in range(2):
        assert [run(pair, user.draw), run(pair, user.draw)] == expected
        state.RNG.seed(0)


def test_another_streams_function_keeps_its_values(one, package, tmp_path):
    (config,) = package(config=CONFIG)
    with one.activate():
        with Gate(tmp_path) as gate:
            with amonarch.Stream("side").activate():
                first = remote(lambda: gate.wait() or config.SCALE)()
            eventually(gate.reached)
            assert remote(lambda: config.SCALE)().result() == 1
            config.SCALE = 2
            second = remote(lambda: config.SCALE)()
            eventually(lambda: "main" in one.status().result()[0].running)
        assert (first.result(), second.result()) == (1, 2)


def test_a_kept_object_sees_its_modules_values(one, package):
    config, model = package(config=CONFIG, model=MODEL)
    with one.activate():
        layer = remote(lambda: OpaqueRef(model.Layer()))().result()
    config.SCALE = 4
    assert run(one, lambda ref: ref.value(), layer) == 4


def test_the_scripts_values_reach_kept_objects_and_new_workers(tmp_path):
    (tmp_path / "knobs.py").write_text("SCALE = 1\ndef read(): return SCALE\n")
    source = """
        import os, signal, amonarch, knobs
        from amonarch import remote

        class Options:
            pass

        SCALE, CALLS, options = 1, 0, Options()
        options.shift = 0

        class Model:
            bias = 0
            def __call__(self):
                global CALLS
                CALLS += 1
                return SCALE, self.bias + options.shift, CALLS

        with amonarch.local_mesh(dp=1, device="cpu", stall_after=0.2) as mesh, mesh.activate():
            model = remote(lambda: amonarch.OpaqueRef(Model()))().result()
            for SCALE, Model.bias, options.shift in ((2, 0, 0), (2, 3, 0), (4, 3, 1)):
                print(remote(lambda ref: ref.value())(model).result())

            started = remote(lambda: os.path.exists("started"))
            def wait():
                open("started", "w").close()
                while not os.path.exists("done"):
                    pass
                return knobs.SCALE
            with amonarch.Stream("side").activate():
                waiting = remote(wait)()
            while not started().result():
                pass
            knobs.SCALE = 5
            print("knobs.SCALE" in str(remote(knobs.read)().exception()))
            open("done", "w").close()
            print(waiting.result(), remote(knobs.read)().result())

            remote(lambda: os.kill(os.getpid(), signal.SIGKILL))().exception()
            mesh.restart().result()
            print(remote(knobs.read)().result())
    """
    done = run_script(tmp_path, source, cwd=tmp_path)
    expected = ["(2, 0, 1)", "(2, 3, 2)", "(4, 4, 3)", "True", "1 5", "5"]
    assert done.stdout.splitlines() == expected, done.stderr


def _trained(mesh):
    local = torch.nn.Linear(3, 2)
    local.bias.requires_grad_(False)
    model = distribute(torch.nn.Linear(3, 2), mesh)
    model.bias.requires_grad_(False)
    with torch.no_grad():
        model.weight.copy_(distribute(local.weight.detach(), mesh))
    for each in (local, model):
        each.weight.square().sum().backward()
    return local, model


def test_arguments_come_with_their_gradients(one):
    def describe(*tensors):
        return [(t.requires_grad, t.grad, isinstance(t, torch.nn.Parameter)) for t in tensors]

    local, model = _trained(one)
    expected = describe(*local.parameters())
    assert_same(run(one, describe, model.weight, model.bias), expected)
    assert_same(run(one, lambda m: describe(*m.parameters()), model), expected)
    assert_same(run(one, lambda: describe(*model.parameters())), expected)
    assert_same(run(one, lambda m: describe(*m.parameters()), local), expected)
    assert run(one, describe, model.weight * 2, model.weight.detach()) == [
        (True, None, False),
        (False, None, False),
    ]


def test_gradients_are_written_only_if_declared(one):
    def clip(model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    def again(model):
        model.zero_grad()
        with torch.enable_grad():
            model.weight.sum().backward()

    local, model = _trained(one)
    for step in (clip, again):
        step(local)
        with torch.no_grad():
            remote(step, mutates=["model"])(model).result()
        assert_same(inspect(model.weight.grad), local.weight.grad)
    with pytest.raises(amonarch.RemoteException, match=r"wrote to the \.grad of argument 'model'"):
        remote(clip)(model).result()
    with pytest.raises(amonarch.RequiresGrad):
        remote(lambda w: w.add_(1), propagate="mocked")(model.weight)


GENERATORS = {
    "torch": (torch.Generator().manual_seed, lambda g: torch.rand(4, generator=g).tolist()),
    "python": (random.Random, lambda g: [g.random() for _ in range(4)]),
    "numpy": (numpy.random.default_rng, lambda g: g.random(4).tolist()),
    "spawned": (numpy.random.default_rng, lambda g: g.spawn(1)[0].random(4).tolist()),
    "legacy": (numpy.random.RandomState, lambda g: g.rand(4).tolist()),
    "bits": (numpy.random.Philox, lambda g: g.random_raw(4).tolist()),
}


@pytest.mark.parametrize(("seeded", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_never_repeats_and_its_seed_decides(pair, seeded, draw):
    def draws():
        generator = seeded(3)
        passed = [run(pair, draw, generator) for _ in range(2)]
        both = run(pair, lambda same: draw(same) + draw(generator), generator)
        return [
            *passed[0],
            *passed[1],
            *both,
            *run(pair, lambda: draw(generator)),
            *draw(generator),
        ]

    first = draws()
    assert len(set(first)) == 24 and first[:4] == draw(seeded(3)) and first == draws()
    with pair.vary_rng("dp"):
        ours, theirs = call_on_all(pair, draw, seeded(3))
    assert ours != theirs


@pytest.mark.parametrize("kind", ["torch", "python", "numpy"])
def test_a_generator_does_not_repeat_in_replays(one, kind):
    seeded, draw = GENERATORS[kind]
    generator, x = seeded(0), distribute(torch.zeros(4), one)
    noise = remote(lambda t, g: t + t.new_tensor(draw(g)), propagate=lambda t, g: t + 0)
    step = amonarch.compile(lambda t: noise(t, generator))
    assert len({value for _ in range(5) for value in inspect(step(x)).tolist()}) == 20


def test_a_cached_call_with_a_generator_blocks_once(one, tmp_path):
    noise = remote(lambda t, g: torch.rand(t.shape, generator=g), propagate="cached")
    generator, x = torch.Generator().manual_seed(1), distribute(torch.zeros(4), one)
    first = noise(x, generator)
    with Gate(tmp_path) as gate:
        second = noise(gate.hold(x), generator)
    third = remote(noise.fn, propagate="mocked")(x, generator)
    assert len({*torch.cat(inspect([first, second, third])).tolist()}) == 12
    assert generator.initial_seed() == 1


def test_a_processes_own_generator_is_the_workers(one):
    draw, before = random.random, random.getstate()
    assert run(one, lambda: draw()) != run(one, lambda: draw())
    assert random.getstate() == before


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t,
        lambda t: {"a": [t[1:]]},
        lambda t: lambda: t,
        pytest.param(lambda t: t.numpy(), marks=pytest.mark.cpu_only("numpy has no GPU")),
    ],
)
def test_an_opaque_object_fails_with_a_tensor_that_it_kept(one, keep):
    weights = distribute(torch.ones(2), one).clone()
    kept, copied = remote(lambda t: (OpaqueRef(keep(t)), OpaqueRef(t.clone())))(weights).result()
    later = remote(lambda t: OpaqueRef([]))(weights).result()
    remote(lambda ref, t: ref.value.append(t))(later, weights).result()
    weights.copy_(fail_on(0, weights))
    for ref in (kept, later):
        with pytest.raises(ValueError, match="planned"):
            run(one, lambda ref: None, ref)
    assert run(one, lambda ref: ref.value.tolist(), copied) == [1, 1]
    weights.fill_(3)
    assert run(one, lambda ref: ref.value[0].tolist(), later) == [3, 3]


def test_a_kept_tensor_fails_with_a_call_that_mutates_its_keeper(one):
    weights = distribute(torch.ones(2), one).clone()
    kept = remote(lambda t: OpaqueRef(t))(weights).result()
    remote(lambda ref, t: ref.value.add_(t), mutates=["ref"])(kept, fail_on(0, weights))
    with pytest.raises(ValueError, match="planned"):
        inspect(weights)


@dataclasses.dataclass
class Batch:
    inputs: torch.Tensor


def test_arguments_may_be_any_tree(one):
    x = distribute(torch.ones(2), one)
    config = {"batch": Batch(x)}
    config["root"] = config
    assert run(one, lambda c: c["root"]["batch"].inputs.tolist(), config) == [1, 1]
    with pytest.raises(amonarch.LocalTensor, match="'batch'"):
        remote(lambda t, batch: None)(x, [Batch(x), torch.ones(2)])
    with pytest.raises(amonarch.LocalTensor, match="'model'"):
        remote(lambda t, model: None, mutates=["model"])(x, torch.nn.Linear(1, 1))


def test_compiled_classes_and_backends_go_by_name(one, tmp_path):
    from safetensors import safe_open
    from safetensors.torch import save_file

    save_file({"w": torch.ones(2)}, tmp_path / "w")
    cudnn = torch.backends.cudnn
    assert run(one, lambda: safe_open(tmp_path / "w", "pt").keys()) == ["w"]
    assert run(one, lambda: cudnn is torch.backends.cudnn)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    text: str


class Sealed(Exception):
    args = property(lambda self: ("bad tile",))
    rank = property(lambda self: 9)


class Unprintable(Exception):
    __notes__ = property(lambda self: 1 / 0)


@pytest.mark.parametrize("kind", [Frozen, Sealed, Unprintable])
def test_an_unusual_error_keeps_its_type_and_text(one, kind):
    def fail():
        raise kind("bad tile")

    with one.activate():
        error = remote(fail)().exception()
    assert isinstance(error, kind) and type(error.exception) is kind
    assert error.rank == 0 and "bad tile" in str(error)


@pytest.mark.parametrize(
    ("end", "status"), [(lambda: sys.exit(3), 3), (int, 0), (lambda: 1 / 0, 1)]
)
def test_a_forked_child_ends_with_its_function(one, end, status):
    def fork():
        import os

        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := os.fork()) else end()

    assert run(one, fork) == status


def test_arrays_agree_by_their_elements(pair):
    def array(rank, last):
        values = numpy.full(300_000, numpy.nan)
        values[-1] = last * int(rank)
        # Equal, but with another pickle.
        return {"a": values, "b": 1} if rank else {"b": 1, "a": values}

    assert remote(array)(pair.rank("dp"), 0).result()["a"][-1] == 0
    with pytest.raises(amonarch.RanksDisagree):
        remote(array)(pair.rank("dp"), 1).result()


def test_a_call_that_runs_out_of_descriptors_gives_them_back(one):
    def limit(count):
        import resource

        before, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, most))
        return before

    def hoard(count):
        files = []
        for _ in range(count):
            files.append(open(__file__))  # noqa: SIM115

    before = run(one, limit, 500)
    try:
        with pytest.raises(OSError, match="Too many open files"):
            run(one, hoard, 500)
        run(one, hoard, 5)
    finally:
        run(one, limit, before)


def test_kept_classes_of_one_name_stay_apart(one):
    def keep(value):
        class Local:
            scale = value

        with one.activate():
            return Local, remote(lambda: OpaqueRef(Local()))().result()

    (first, a), (_, b) = keep(1), keep(2)
    first.scale = 3
    assert run(one, lambda *refs: [ref.value.scale for ref in refs], a, b) == [3, 2]


def test_what_cannot_travel_is_each_workers_own(one, package):
    (odd,) = package(
        odd="""
            import os, tempfile, torch

            class Proxy:
                def __getattribute__(self, name): raise RuntimeError("outside a request")
                def __call__(self): pass
            class Picky:
                def __new__(cls, needed): return super().__new__(cls)
            class Owner:
                def __init__(self): self.path = tempfile.mkdtemp()
                def __del__(self, remove=os.rmdir): remove(self.path)

            PROXY, PICKY, OWNER, MODEL = Proxy(), Picky(1), Owner(), torch.nn.Linear(1, 1)
            def use(): return len([PROXY, PICKY, MODEL, os.stat(OWNER.path)]), MODEL.training
        """
    )
    odd.MODEL.eval()
    assert run(one, odd.use) == run(one, odd.use) == odd.use() == (4, False)


def test_a_pipe_sees_variables_and_moves_its_generator_on(one, package):
    (source,) = package(source="SCALE = 1\ndef read(pipe, g): yield SCALE, g.random()")
    source.SCALE, generator = 2, random.Random(0)
    with one.activate(), amonarch.create_pipe(source.read, generator) as pipe:
        scale, drawn = pipe.recv().result()
    assert scale == 2 and drawn == random.Random(0).random() != generator.random()
