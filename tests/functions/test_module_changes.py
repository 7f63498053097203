"""What the controller changed in a module reaches workers, and the rest stays their own."""

import importlib
import itertools
import textwrap
import threading

import pytest
import torch
from support import Gate, call_on_all, run_script

import amonarch
from amonarch import remote
from amonarch.shipping import territories
from amonarch.shipping.user_code import is_users, mentions_of

_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module into a new package, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    package = f"changed_{next(_numbers)}"
    (tmp_path / package).mkdir()

    def load(name, source, now=True):
        (tmp_path / package / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(f"{package}.{name}") if now else f"{package}.{name}"

    return load


def run(mesh, function, *args):
    return call_on_all(mesh, function, *args)[0]


RANKED = """
    import os, types
    def rank(): return int(os.environ.get("RANK", 0))
    RANK, PID = rank(), [os.getpid()]
    FILES = "abcd"[bool(RANK)::2]
    OPTIONS = {"rank": RANK, "scale": 1, "inner": types.SimpleNamespace(rank=RANK, scale=1)}
    def read(): return FILES, OPTIONS["rank"], OPTIONS["scale"], vars(OPTIONS["inner"])
    def is_own(): return PID == [os.getpid()]
"""


def test_each_rank_keeps_what_the_controller_has_not_changed(pair, load):
    ranked = load("ranked", RANKED)
    ranked.OPTIONS["scale"] = ranked.OPTIONS["inner"].scale = 2
    assert call_on_all(pair, ranked.is_own) == [True, True]
    assert call_on_all(pair, ranked.read) == [
        (files, rank, 2, {"rank": rank, "scale": 2}) for rank, files in [(0, "ac"), (2, "bd")]
    ]
    for ranked.FILES, ranked.OPTIONS["rank"] in (("x", 7), ("ac", 0)):
        assert [each[:2] for each in call_on_all(pair, ranked.read)] == [ranked.read()[:2]] * 2


def test_what_functions_left_survives_changes_beside_it(one, load):
    state = load("state", "NAMES, STATE, DATA = {}, {'scale': 1}, None\ndef read(): return NAMES")
    plugin = load("plugin", "from . import state\nstate.NAMES['theirs'] = state.DATA = 1", False)
    run(one, lambda name: importlib.import_module(name) and None, plugin)
    state.NAMES["ours"] = 2
    assert run(one, state.read) == {"theirs": 1, "ours": 2} and run(one, lambda: state.DATA) == 1
    for _ in range(2):  # the import's dict, and then one that the controller made
        run(one, lambda: state.STATE.update(model="loaded"))
        state.STATE["more"] = 2
        del state.STATE["scale"]
        assert run(one, lambda: state.STATE) == {"model": "loaded", "more": 2}
        state.STATE = {"scale": 1}


KINDS = """
    import collections, functools, logging, numpy, torch
    NET = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
    torch.nn.init.ones_(NET[0].weight)
    ARRAY, TABLE, ROWS = numpy.zeros(9), dict.fromkeys(range(2000), 0), [{"a": 0}, (1, [])]
    ORDER, NAMES, LOGGED = collections.OrderedDict(a=1, b=2), {"a"}, {"log": logging.getLogger()}
    SCALE = 1
    class Slotted:
        __slots__ = ("value", "unset")
    SLOTTED = Slotted()
    SLOTTED.value = 1
    def counter(value=1):
        def put(new):
            nonlocal value
            value = new
        return (lambda: value), put
    get, put = counter()
    @functools.singledispatch
    def dispatch(x): return 0
    @dispatch.register
    def _(x: int): return SCALE
    def read():
        return (
            NET[1].training, repr(NET), NET[0].weight.item(), ARRAY.tolist(), repr(TABLE[5]),
            ROWS, list(ORDER), NAMES, LOGGED.get("level"), SLOTTED.value, get(), dispatch(1),
            getattr(read, "mark", 0), len(TABLE),
        )
"""


@pytest.mark.parametrize("calls", [1, 2, 3])
def test_every_kind_of_change_arrives(one, load, calls):
    kinds = load("kinds", KINDS)
    changes = """
        NET.eval(); NET[0].weight.data.mul_(2); NET[0].weight.detach().numpy()[0] = 5
        ARRAY[3:][0] = 1; TABLE[5] = False; TABLE.update(dict.fromkeys(range(5000), 1))
        ROWS[0]["a"] = 1; ROWS[1][1].append(1); ROWS.reverse(); ROWS[1]["a"] = 0; ROWS[0][1].pop()
        TABLE[5] = 2; ORDER.move_to_end("a"); NAMES.add("b"); LOGGED["level"] = 3; SLOTTED.value = 2
        put(3); SCALE = 4; read.mark = 5; get = counter(6)[0]; ARRAY[3] = 0
        NET[1].__class__ = torch.nn.AlphaDropout
    """
    for change in ["", *changes.replace("\n", ";").split(";")]:
        exec(change.strip(), vars(kinds))
        for _ in range(calls):
            assert run(one, kinds.read) == kinds.read(), change


ROUTES = """
    import types
    from . import other
    SCALE, LIMIT, STEPS, HOOKS = 1, 1, [0], {}
    BOX = types.SimpleNamespace(size=1)
    class Base:
        size = 1
    class Kind(Base):
        def get(self): return self.size
    def first(): return SCALE
    def second(): return LIMIT
    def helper(extra=0): return first() + extra
    chosen = first
    def read():
        hooks = [hook() for hook in HOOKS.values()]
        late = other.LATE if hasattr(other, "LATE") else None
        return helper(), chosen(), Kind().get(), BOX.size, STEPS, hooks, late, globals_free()
    def globals_free():
        try:
            return UNSET
        except NameError:
            return None
"""
CHANGES = """
    SCALE = 2; SCALE = 3; SCALE = 1; LIMIT = 4; chosen = second; LIMIT = 5; chosen = first
    HOOKS["a"] = second; LIMIT = 6; HOOKS["a"] = lambda: other.OWN; other.OWN = 7; HOOKS.clear()
    Base.size = 2; Kind.size = 3; del Kind.size; Base.size = 4; BOX.size = 2; STEPS.append(1)
    helper.__defaults__ = (9,); other.LATE = 1; del other.LATE; UNSET = 1; del UNSET
"""


@pytest.mark.parametrize("by_value", [False, True])
def test_a_change_arrives_after_many_calls_without_one(one, load, by_value):
    load("other", "OWN = 1")
    for change in CHANGES.strip().split("\n"):
        routes = load(f"routes_{next(_numbers)}", ROUTES)
        function = (lambda read=routes.read: read()) if by_value else routes.read
        for step in ["", *change.split(";")]:
            exec(step.strip(), vars(routes))
            for _ in range(3):
                assert run(one, function) == routes.read(), step


def test_a_later_call_does_not_follow_the_code_again(one, load, monkeypatch):
    chain = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(50))
    long = load("long", f"STEP = 0\n{chain}def f50(): return STEP")
    followed = []
    monkeypatch.setattr(territories, "mentions_of", lambda c: followed.append(c) or mentions_of(c))
    counts = []
    for long.STEP in range(6):
        followed.clear()
        assert run(one, lambda: long.f0()) == long.STEP
        counts.append(len({code for code in followed if code.co_filename == long.__file__}))
    assert (counts[0], counts[-3:]) == (51, [0, 0, 0])


def test_a_call_stops_reading_what_its_code_no_longer_leads_to(one, load, caplog):
    routes = load("routes", ROUTES.replace("from . import other", "other = None"))
    for name in ("second", "first", "second", "second"):
        routes.chosen = getattr(routes, name)
        run(one, routes.read)
    routes.chosen, routes.LIMIT = routes.first, threading.Lock()
    assert run(one, routes.read) == routes.read()
    assert "LIMIT" not in caplog.text


def test_aliases_stay_aliases(one, load):
    source = """
        A, L, UNSET = {"n": 1}, [1], object()
        B = {"a": A, "l": L}
        def check(): return B["a"] is A, B["l"] is L, C[0] is A, C[1] is UNSET, A["n"], L
    """
    shared = load("shared", source)
    shared.A["n"] = 5
    shared.L.append(2)
    shared.C = [shared.A, shared.UNSET]
    assert run(one, shared.check) == shared.check() == (True, True, True, True, 5, [1, 2])


def test_a_worker_imports_with_the_values_that_the_controllers_import_saw(one, load):
    config = load("config", "SCALE = 1\ndef read(): return SCALE")
    source = "from .config import SCALE\nDOUBLE = 2 * SCALE\ndef read(): return DOUBLE"
    before = load("before", source)
    config.SCALE = 2
    load("inner", source, False)
    after = load("after", "from .inner import DOUBLE\ndef read(): return DOUBLE")
    config.SCALE = 3
    assert [run(one, each.read) for each in (config, before, after, config)] == [3, 2, 4, 3]


def test_what_an_import_does_to_another_module_is_each_workers_own(one, load):
    config = load("config", "PIDS, NAMES = [], []\ndef read(): return NAMES")
    load("plugin", "from . import config\nconfig.NAMES.append('plugin')")
    source = """
        import os
        from . import config
        config.PIDS.append({"pid": os.getpid()})
        def read(): return config.PIDS == [{"pid": os.getpid(), "mark": 1}]
    """
    setup = load("setup", source)
    config.PIDS[0]["mark"] = 1
    assert run(one, setup.read) and run(one, config.read) == ["plugin"]


def test_a_call_that_runs_late_does_not_see_a_later_change(one, load, tmp_path):
    config = load("config", "OPTIONS = {'scale': 1}\ndef read(): return OPTIONS['scale']")
    with one.activate():
        with Gate(tmp_path) as gate:
            with amonarch.Stream("late").activate():
                gate.hold(torch.ones(1))
                first = remote(config.read)()
            config.OPTIONS["scale"] = 2
            assert remote(config.read)().result() == 2
        assert (first.result(), remote(config.read)().result()) == (1, 2)


def test_a_change_that_cannot_be_sent_is_reported(one, load, caplog):
    config = load("config", "LOG, PAIR = None, {'file': None, 'scale': 1}")
    with open(__file__) as config.LOG:
        config.PAIR = {"file": config.LOG, "scale": 2}
        assert run(one, lambda: (config.LOG, config.PAIR)) == (None, {"file": None, "scale": 2})
    assert "config.LOG" in caplog.text and "config.PAIR" in caplog.text


def test_modules_that_were_imported_before_amonarch(tmp_path):
    sources = {
        "ranked": RANKED,
        "knobs": """
            import os, types
            RANK, A, B, C, D = os.environ.get("RANK"), 1, 1, {"x": 1}, [1]
            class E:
                x, inner = 1, types.SimpleNamespace(x=1, rank=RANK)
            def set_b(value):
                global B
                B = value
            def read(): return RANK, A, B, C, D, E.x, vars(E.inner)
        """,
        "jobs": """
            class Ids:
                def __init__(self): self.n = 0
                def take(self): return self._advance()
                def _advance(self):
                    self.n += 1
                    return self.n
            QUEUE, SEEN, IDS = [1, 2], {}, Ids()
        """,
        "derived": "from knobs import A\nF = 2 * A\ndef read(): return F",
        "importer": "import os, amonarch\nRANK, G = os.environ.get('RANK'), 1",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    source = """
        import knobs, ranked
        from knobs import C
        print(knobs.RANK, ranked.OPTIONS)
        knobs.A = C["x"] = knobs.E.x = knobs.E.inner.x = 2
        knobs.set_b(2)
        knobs.D.append(2)
        import jobs
        taken = jobs.QUEUE.pop(), jobs.SEEN.setdefault("a", 1), jobs.IDS.take()
        own = ranked.OPTIONS.get("scale")
        import derived, importer, amonarch
        importer.G = 2

        def read():
            return derived.read(), knobs.read(), ranked.read()[:2], importer.RANK, importer.G

        with amonarch.local_mesh(dp=2, device="cpu") as mesh, mesh.activate():
            print(amonarch.remote(read).call_on_all_and_fetch().result()[1])
            print(amonarch.remote(lambda: (jobs.QUEUE, jobs.SEEN, jobs.IDS.n))().result())
    """
    done = run_script(tmp_path, source, cwd=tmp_path)
    expected = (4, ("1", 2, 2, {"x": 2}, [1, 2], 2, {"x": 2, "rank": "1"}), ("bd", 1), "1", 2)
    assert done.stdout.splitlines()[1:] == [str(expected), str(([1], {"a": 1}, 1))], done.stderr


def test_a_key_that_cannot_be_sent_leaves_the_rest_working(one, load, caplog):
    state = load("state", "LOCKS, SCALE = {}, 1\ndef read(): return len(LOCKS), SCALE")
    state.LOCKS[threading.Lock()] = threading.Lock()
    state.SCALE = 2
    assert run(one, state.read) == (0, 2)
    assert "state.LOCKS" in caplog.text


def test_a_library_that_pip_put_in_another_folder_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("put_by_pip.py", "written_by_hand.py"):
        (tmp_path / name).touch()
    (tmp_path / "put_by_pip-1.0.dist-info").mkdir()
    (tmp_path / "put_by_pip-1.0.dist-info/RECORD").write_text("put_by_pip.py,sha256=0,0\n")
    modules = map(importlib.import_module, ("put_by_pip", "written_by_hand"))
    assert [is_users(module.__name__) for module in modules] == [False, True]
