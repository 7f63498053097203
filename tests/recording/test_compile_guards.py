"""A replay never uses stale Python state."""

import bdb
import collections
import contextvars
import copy
import dataclasses
import datetime
import functools
import importlib
import itertools
import json
import math
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support import assert_same, counted
from torch import nn
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import compile, distribute, inspect, remote
from amonarch.recording.compiled import RECORDINGS

SCALE = 2.0
TOTAL = 0


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.fixture
def x(one):
    return distribute(torch.ones(4), one)


def setting(holder, name):
    return functools.partial(setattr, holder, name)


def scalings(patch):
    """For each kind of state: a name, a function that reads a number, and one that sets it."""
    yield "global", lambda: SCALE, lambda v: patch.setitem(globals(), "SCALE", v)
    yield "globals()", lambda: globals()["SCALE"], lambda v: patch.setitem(globals(), "SCALE", v)
    yield "eval", lambda: eval("SCALE"), lambda v: patch.setitem(globals(), "SCALE", v)
    cell = 0

    def set_cell(value):
        nonlocal cell
        cell = value

    yield "cell", lambda: cell, set_cell
    module = types.ModuleType("tuning")
    patch.setitem(sys.modules, "tuning", module)
    yield "module", lambda: module.k, setting(module, "k")

    def imports():
        from tuning import k

        return k

    yield "import", imports, setting(module, "k")
    yield "library", lambda: json.k, lambda v: patch.setattr(json, "k", v, raising=False)
    plain = Plain()
    yield "attribute", lambda: plain.k, setting(plain, "k")
    yield "getattr", lambda: getattr(plain, "".join("k"), 0), setting(plain, "k")
    yield "vars", lambda: vars(plain)["k"], setting(plain, "k")
    yield "new __dict__", lambda: plain.k, lambda v: setattr(plain, "__dict__", {"k": v})
    yield "attrgetter", lambda: operator.attrgetter("k")(plain), setting(plain, "k")
    yield "key", lambda: sum(map(operator.attrgetter("k"), [plain])), setting(plain, "k")
    dotted = type("Dotted", (dict,), {"__getattr__": dict.get, "__setattr__": dict.__setitem__})()
    yield "item as attribute", lambda: dotted.k, setting(dotted, "k")
    yield "copy", lambda: copy.copy(plain).k, setting(plain, "k")
    yield "deepcopy", lambda: copy.deepcopy([plain])[0].k, setting(plain, "k")
    yield "format", lambda: float("{0.k}".format(plain)), setting(plain, "k")  # noqa: UP030, UP032
    weak, proxy = weakref.ref(plain), weakref.proxy(plain)
    yield "weakref", lambda: weak().k, setting(plain, "k")
    yield "proxy", lambda: proxy.k, setting(plain, "k")
    singleton = functools.cache(Plain)
    yield "cached object", lambda: singleton().k, lambda v: setattr(singleton(), "k", v)

    def nested(depth):
        return nested(depth - 1) * plain.k if depth else 1

    yield "recursion", lambda: nested(1), setting(plain, "k")

    def matches():
        match plain:
            case Plain(k=k):
                return k

    yield "match", matches, setting(plain, "k")
    chain = Plain(a=Plain(b=[{"c": (Plain(d=Plain(e=Plain(f=plain))),)}]))
    yield "depth", lambda: chain.a.b[0]["c"][0].d.e.f.k, setting(plain, "k")

    class Base:
        k = 0

        def get(self):
            return self.k

    class Derived(Base):
        @property
        def twice(self):
            return 2 * super().get()

    derived, kinds = Derived(), {v: type("Kind", (Base,), {"k": v}) for v in (2.0, 3.0)}
    yield "class", lambda: Derived.k, setting(Base, "k")
    yield "class, by a new instance", lambda: Derived().twice, setting(Base, "k")
    yield "property", lambda: derived.twice, setting(derived, "k")
    yield "bound method", derived.get, setting(derived, "k")
    getters = {2.0: lambda *_: 2.0, 3.0: lambda *_: 3.0}
    yield "super", lambda: derived.twice, lambda v: setattr(Base, "get", getters[v])
    turned = Base()
    yield "__class__", lambda: turned.k, lambda v: setattr(turned, "__class__", kinds[v])
    yield "operator", lambda: -derived, lambda v: setattr(Base, "__neg__", getters[v])
    yield "__call__", lambda: derived(), lambda v: setattr(Base, "__call__", getters[v])
    yield "function", lambda: module.f(), lambda v: setattr(module, "f", getters[v])
    edited = lambda *_: 0  # noqa: E731
    yield "code", edited, lambda v: setattr(edited, "__code__", getters[v].__code__)
    default, keyword = (lambda k=0: k), (lambda *, k=0: k)
    yield "default", default, lambda v: setattr(default, "__defaults__", (v,))
    yield "keyword default", keyword, lambda v: keyword.__kwdefaults__.update(k=v)
    partial = functools.partial(keyword, k=0)
    yield "partial", partial, lambda v: partial.keywords.update(k=v)
    slotted = type("Slotted", (), {"__slots__": ("k",)})()
    yield "slot", lambda: slotted.k, setting(slotted, "k")
    space, own = types.SimpleNamespace(), threading.local()
    yield "namespace", lambda: space == types.SimpleNamespace(k=2.0), setting(space, "k")
    yield "thread-local", lambda: own.k, setting(own, "k")
    variable = contextvars.ContextVar("k")
    yield "context variable", lambda: variable.get(), variable.set
    yield "environ", lambda: float(os.getenv("SCALE")), lambda v: patch.setenv("SCALE", str(v))

    table, items = dict.fromkeys(range(1000), 0), [0] * 1000
    for name, read in {
        "item": lambda: table[999],
        "get": lambda: table.get(999),
        "values": lambda: sum(table.values()),
        "unpacked": lambda: {**table}[999],
        "view": functools.partial(sum, table.values()),
        "chained": lambda: collections.ChainMap({}, table)[999],
        "read-only": functools.partial(lambda t: t[999], types.MappingProxyType(table)),
    }.items():
        yield f"dict {name}", read, functools.partial(table.__setitem__, 999)
    rows = {"row": items}
    for name, read in {
        "item": lambda: items[-1],
        "slice": lambda: items[998:][1],
        "sorted": lambda: sorted(items)[-1],
        "star": lambda: max(*items),
        "loop": lambda: sum(item for item in items),
        "in": lambda: 2.0 in items,
        "text": lambda: f"{items}".count("2"),
        "nested": lambda: sum(map(sum, rows.values())),
        "in a new list": lambda: numpy.array([items]).sum().item(),
        "yielded": lambda: sum(itertools.chain.from_iterable(rows[k] for k in rows)),
        "mapped": lambda: sum(map(sum, map(lambda k: rows[k], rows))),  # noqa: C417
    }.items():
        yield f"list {name}", read, functools.partial(items.__setitem__, 999)
    for kind in (list, set, collections.deque, collections.Counter):
        box = kind()

        def fill(value, box=box):
            box.clear()
            (box.update if hasattr(box, "update") else box.extend)(range(int(value) - 2))

        yield f"{kind.__name__} len", lambda box=box: len(box), fill
        yield f"{kind.__name__} truth", lambda box=box: 5 if box else 7, fill
        yield f"{kind.__name__} member", lambda box=box: 0 in box, fill
    ordered = collections.OrderedDict.fromkeys((2.0, 3.0))
    yield "order", lambda: next(iter(ordered)), lambda v: ordered.move_to_end(v, last=False)
    yield "equal list", lambda: plain.k[0], lambda v: setattr(plain, "k", [v])
    array, tensor = numpy.zeros(500), torch.zeros(500)
    yield "array", lambda: float(array[499]), array.fill
    yield "array method", lambda: array.T.sum().item(), array.fill
    yield "local tensor", lambda: tensor[499], tensor.fill_
    yield "local tensor, by numpy", lambda: tensor.sum().item(), tensor.numpy().fill


@pytest.mark.parametrize("others", [0, 30])  # many guards are checked in another way than a few
def test_a_change_makes_a_new_recording_and_switching_back_reuses_the_old(x, monkeypatch, others):
    many, is_on = [Plain(on=True) for _ in range(others)], lambda other: other.on
    for name, read, write in scalings(monkeypatch):
        step, runs = counted(lambda x, read=read: x * read() if all(map(is_on, many)) else x)
        results, expected = [], []
        for value in (2.0, 2.0, 3.0, 2.0, 3.0):
            write(value)
            results.append(step(x))
            expected.append(torch.ones(4) * read())
        assert not torch.equal(expected[1], expected[2]), name
        assert all(map(torch.equal, inspect(results), expected)), name
        assert len(runs) == 2, name


def test_what_the_body_does_not_read_makes_no_recording(x):
    options, table, items = Plain(read=2, unread=0), {"read": 3, "unread": 0}, [4, 0]
    step, runs = counted(lambda x, o: x * o.read * table["read"] * items[0] * len(items))
    for n in range(4):
        options.unread = table["unread"] = table[n] = items[1] = n
        assert inspect(step(x, options))[0] == 48
    assert len(runs) == 1


def test_a_cached_result_counts_until_its_cache_is_cleared(x):
    options = Plain(k=2.5)
    cached = functools.lru_cache(lambda: options.k)
    step, runs = counted(lambda x: x * cached())
    step(x)
    options.k = 3.5
    assert inspect(step(x))[0] == 2.5 and len(runs) == 1
    cached.cache_clear()
    assert inspect(step(x))[0] == 3.5


def test_arguments_count_by_their_attributes_even_at_the_first_reuse(x):
    class Loss:
        __slots__ = ("weight",)

        def __call__(self, x):
            return x * self.weight

    loss, step = Loss(), compile(lambda x, f: f(x))
    for loss.weight in (1, 2, 3, 1):
        assert inspect(step(x, loss))[0] == loss.weight
    step = compile(lambda x: x * x.weight)
    for x.weight in (1, 2, 1):
        assert inspect(step(x))[0] == x.weight


def test_hooks_of_modules_and_tensors_come_and_go(one, x):
    layer = distribute(nn.Linear(4, 1, bias=False), one)

    def gradient(x):
        layer.zero_grad()
        y = checkpoint(layer, x.detach().requires_grad_(), use_reentrant=False)
        y.register_hook(lambda grad: grad + 1)
        y.square().sum().backward()
        return layer.weight.grad

    def double(weight):
        weight.grad.mul_(2)

    step, runs = counted(gradient)
    for _ in range(2):
        layer.zero_grad()
        plain = inspect(step(x))
    registrations = [
        lambda: layer.register_forward_hook(lambda module, args, out: out * 7),
        lambda: layer.register_forward_pre_hook(lambda module, args: args[0] * 3),
        lambda: nn.modules.module.register_module_forward_hook(lambda module, args, out: -out),
        lambda: layer.weight.register_hook(lambda grad: grad * 5),
        lambda: layer.weight.register_post_accumulate_grad_hook(double),
    ]
    for register in registrations:
        with register():
            expected = inspect(gradient(x))
            assert not torch.equal(expected, plain)
            assert_same(inspect([step(x), step(x)]), [expected] * 2)
        before = len(runs)
        layer.zero_grad()
        assert_same(inspect(step(x)), plain)
        assert len(runs) == before


def test_a_remote_function_sees_its_current_state(x, monkeypatch):
    options = Plain(shift=0)
    scaled = remote(lambda t, o: t * SCALE + o.shift, propagate=lambda t, o: t.clone())
    step, runs = counted(lambda x: scaled(x, options))
    for scale, options.shift in [(2, 0), (3, 0), (3, 1), (2, 0)]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert inspect(step(x))[0] == scale + options.shift
    assert len(runs) == 3


def test_a_remote_function_in_a_module_sees_that_module_as_it_is(x, tmp_path, monkeypatch):
    (tmp_path / "knobs.py").write_text("GAIN = {'value': 1}")
    source = "def run(t):\n    import knobs\n    return t * knobs.GAIN['value'] + SHIFT\nSHIFT = 0"
    (tmp_path / "staged.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    knobs, staged = map(importlib.import_module, ("knobs", "staged"))
    run = remote("staged.run", propagate=torch.clone)
    step, runs = counted(lambda x: run(x))
    for gain, staged.SHIFT in [(2, 0), (3, 0), (3, 1), (2, 0), (3, 1)] * 2:
        knobs.GAIN["value"] = gain
        assert inspect(step(x))[0] == gain + staged.SHIFT
    assert len(runs) == 3


@pytest.mark.cpu_only("CUDA has no flash attention in float32")
def test_a_setting_of_torch_that_chooses_ops_makes_a_new_recording(one):
    q = distribute(torch.randn(1, 2, 64, 8), one)
    attend = lambda q: nn.functional.scaled_dot_product_attention(q, q, q)  # noqa: E731
    step, runs = counted(attend)
    for backend in ("FLASH_ATTENTION", "MATH") * 2:
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
            assert torch.equal(*inspect([step(q), attend(q)]))
    assert len(runs) == 2


def progressions():
    """For each body that changes what it reads: the variable's name, and a number for each call."""
    calls, state, seen, table = 0, Plain(n=0), [], collections.Counter()

    def counter():
        nonlocal calls
        calls += 1
        return calls // 3

    def attribute():
        state.n = state.n + 1
        return state.n

    def total():
        global TOTAL
        TOTAL += 1
        return TOTAL

    def counts():
        table["a"] += 1
        return sum(table.values())

    global TOTAL
    TOTAL = 0
    yield "calls", counter
    yield "state.n", attribute
    yield "TOTAL", total
    yield "table", counts
    yield "seen", lambda: (seen.append(1), len(seen))[1]
    stack, tensor, array = list(range(99)), torch.zeros(()), numpy.zeros(1)
    yield "stack", lambda: stack.pop()
    yield "tensor", lambda: tensor.add_(1)
    yield "array", lambda: numpy.add(array, 1, out=array).item()
    count, numbers, cycle = itertools.count(), (n for n in range(99)), itertools.cycle([1, 2, 3])
    yield "count", lambda: next(count)
    yield "numbers", lambda: numbers.send(None)
    yield "cycle", lambda: sum(n for n, _ in zip(cycle, "a", strict=False))
    random.seed(0)
    numpy.random.seed(0)
    rng = numpy.random.default_rng(0)
    yield "random.random", lambda: random.random()
    yield "random", lambda: random.randint(0, 99)
    yield "numpy.random", lambda: numpy.random.rand()
    yield "rng", lambda: rng.random()


def test_a_body_that_changes_what_it_reads_gives_the_eager_result(x):
    expected = [[torch.ones(4) * number() for _ in range(17)] for _, number in progressions()]
    for (name, number), values in zip(progressions(), expected, strict=True):
        step = compile(lambda x, number=number: x * number(), verify=False)
        with pytest.warns(RuntimeWarning, match=f"runs eagerly.*`{name}"):
            assert_same(inspect([step(x) for _ in values]), values)


def test_the_clock_files_and_other_threads_are_read_at_each_call(x, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        for read in (
            lambda: time.perf_counter(),
            lambda: datetime.datetime.now().second,
            lambda: len(os.urandom(1)),
            lambda: len(os.listdir(tmp_path)),
            lambda: random.Random().random(),
            lambda: numpy.random.default_rng().random(),
            lambda: pool.submit(lambda: SCALE).result(),
        ):
            step, runs = counted(lambda x, read=read: x * read())
            inspect([step(x) for _ in range(4)])
            assert len(runs) == 4


def test_only_the_first_reuse_raises_and_it_names_the_variable(x):
    scale, ticks = 1, itertools.count()
    step = compile(lambda x: x * scale)
    step(x)
    scale = 2
    with pytest.raises(RuntimeError, match=r"(?s)diverges.*`scale` changed"):
        step(x)
    for scale in (1, 2, 3, 4, 2):
        assert inspect(step(x))[0] == scale
    step = compile(lambda x: x * next(ticks))
    step(x)
    with pytest.raises(RuntimeError, match=r"(?s)diverges.*`ticks`"):
        step(x)


def test_tensors_that_a_body_keeps_for_its_next_call_stay_alive(x):
    state, history = Plain(h=x, mask=None), []

    def recur(x):
        state.h = state.h * 2 + x
        history.append(x * len(history))
        return state.h + sum(history)

    def masked(x):
        if state.mask is None:
            state.mask = x * 3
        return x + state.mask

    step = compile(recur)
    assert [inspect(step(x))[0] for _ in range(5)] == [3, 8, 18, 37, 73]
    step, runs = counted(masked, verify=True)
    assert [inspect(step(x))[0] for _ in range(6)] == [4] * 6
    assert len(runs) == 3
    ticks, before = itertools.count(), state.h
    with pytest.raises(amonarch.UsageError, match=r"`state\.h`"):
        compile(lambda: setattr(state, "h", state.h + next(ticks)))()
    assert state.h is before


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_step_on_every_third_call_equals_the_eager_one(one, x, warmup):
    def trained(wrap):
        weight = distribute(torch.ones(4, requires_grad=True), one)
        optimizer, calls = torch.optim.SGD([weight], lr=0.1), 0

        @wrap
        def step(x):
            nonlocal calls
            calls += 1
            (weight * x).square().sum().backward()
            if calls % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()

        for _ in range(10):
            step(x)
        return inspect(weight), calls

    assert_same(trained(compile(warmup=warmup, verify=not warmup)), trained(lambda fn: fn))


def test_caches_flags_counts_and_logs_do_not_stop_replays(x):
    class Model:
        busy, stack, calls = False, [], 0

        @functools.cached_property
        def factor(self):
            return math.sqrt(4)

    def body(x):
        Model.calls += 1
        before, model.busy = model.busy, True
        model.stack.append(model.factor)
        warnings.warn("once", stacklevel=1)
        model.busy = before
        return x * model.stack.pop()

    model = Model()
    step, runs = counted(body, verify=True)
    with pytest.warns(UserWarning, match="once"):
        assert [inspect(step(x))[0] for _ in range(6)] == [2] * 6
    assert len(runs) == 2


def test_a_replay_repeats_assignments(x):
    state = Plain()

    def choose(x, scale):
        state.scale = scale
        return x + 0

    first, second = compile(choose), compile(lambda x: x * state.scale, verify=False)
    for scale in (1, 1, 2, 2, 1, 2):
        assert inspect(second(first(x, scale)))[0] == scale


@pytest.mark.parametrize("verify", [False, True])
def test_a_body_may_delete_a_variable_that_it_captured(x, verify):
    total, term = x * 0, x * 2

    @compile(verify=verify)
    def add():
        nonlocal term
        total.add_(term)
        del term

    for _ in range(3):
        add()
    term = x * 10
    add()
    assert inspect(total)[0] == 16


def test_an_argument_that_counts_by_value_may_not_be_changed(x):
    @dataclasses.dataclass
    class Progress:
        step: int = 0

    for body, argument in [
        (lambda given: x * given.add_(1), torch.zeros(())),
        (lambda given: given.fill(1), numpy.zeros(2)),
        (lambda given: setattr(given, "step", 1), Progress()),
    ]:
        with pytest.raises(amonarch.UsageError, match="argument `given`"):
            compile(body)(argument)


def test_a_variable_that_keeps_changing_is_named_and_recordings_stay_bounded(x):
    step = compile(lambda x: x * n, verify=False)
    with pytest.warns(RuntimeWarning, match="recorded anew, last because `n` changed"):
        for n in range(RECORDINGS + 5):  # noqa: B007
            last = step(x)
    assert inspect(last)[0] == n and f"{RECORDINGS} recordings" in repr(step)


def test_a_copy_has_its_own_compiled_method(x):
    class Scale:
        @compile
        def apply(self, x):
            return x * self.weight

    first = Scale()
    first.weight = 2
    first.apply(x)
    second = copy.copy(first)
    second.weight = 3
    assert inspect([first.apply(x)[0], second.apply(x)[0]]) == [2, 3]


def test_a_returned_or_assigned_learning_rate_is_the_current_one(one):
    optimizer = torch.optim.SGD([distribute(torch.ones(1, requires_grad=True), one)], lr=1.0)
    state = Plain()

    def rates():
        state.lr = optimizer.param_groups[0]["lr"]
        return state.lr * 2

    step, runs = counted(rates)
    for lr in (0.1, 0.2, 0.3):
        optimizer.param_groups[0]["lr"] = lr
        assert repr((step(), state.lr)) == repr((lr * 2, lr))
    assert len(runs) == 2


@pytest.mark.parametrize("verify", [False, True])
def test_a_learning_rate_that_is_rounded_still_takes_effect(one, x, verify):
    optimizer = torch.optim.SGD([distribute(torch.ones(1, requires_grad=True), one)], lr=1.0)
    for use in (lambda lr: torch.tensor([lr])[0], lambda lr: int(lr * 4), lambda lr: float(lr) * 2):
        step = compile(lambda x, use=use: x * use(optimizer.param_groups[0]["lr"]), verify=verify)
        for lr in (0.25, 0.25, 0.25, 0.5, 0.75, 0.25):
            optimizer.param_groups[0]["lr"] = lr
            assert inspect(step(x))[0] == use(lr)


def test_another_tracer_sees_the_body_and_stays_installed(x):
    def body(x):
        y = x * scale
        return y + 1

    def tracer(frame, event, arg):
        if frame.f_code is body.__code__:
            events.append(event)
            return tracer

    events, step, outer, scale = [], compile(body, verify=False), sys.gettrace(), 1
    sys.settrace(tracer)
    try:
        step(x)
        step(x)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    scale = 2
    assert events == ["call", "line", "line", "return"] and inspect(step(x))[0] == 3


def test_a_debugger_in_the_body_works_and_leaves_nothing_stale(x, capsys):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            stops.append(frame.f_code.co_name)
            self.set_continue()

    def body(x):
        Debugger().set_trace()
        return x * scale

    stops, step, outer = [], compile(body, verify=False), sys.gettrace()
    try:
        for scale in (1, 2, 3):
            assert inspect(step(x))[0] == scale
    finally:
        sys.settrace(outer)
    assert stops == ["body"] * 3 and not capsys.readouterr().out
