"""What becomes of the Python state that a compiled body changes."""

import collections
import dataclasses
import functools
import gc
import io
import itertools
import logging
import queue
import sys
import time
import warnings
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import counted

import amonarch
from amonarch import compile, distribute, inspect, remote

log = logging.getLogger("compiled")


@pytest.fixture
def x(one):
    return distribute(torch.ones(1), one)


def value(tensor):
    return inspect(tensor).item()


@pytest.mark.parametrize("verify", [False, True])
def test_a_count_that_is_read_later_is_whole(x, verify):
    state = SimpleNamespace(step=0, anneal=False)

    @compile(verify=verify)
    def step(x):
        state.step += 2
        return x * state.step if state.anneal else x + 0

    results = []
    for state.anneal in [False] * 5 + [True] * 2 + [False] * 3 + [True]:
        results.append(value(step(x)))
    assert results == [1] * 5 + [12, 14] + [1] * 3 + [22] and state.step == 22


def test_another_body_reads_the_whole_count(x):
    counts = collections.Counter()

    @compile
    def tick():
        counts["ticks"] += 1

    read = compile(lambda x: x * sum(counts.values()), verify=False)
    for total in (4, 8, 12):
        for _ in range(4):
            tick()
        assert value(read(x)) == total


@pytest.mark.parametrize("start", [0, 0.5])
def test_a_count_has_eagers_value_after_every_call(x, start):
    class Inherited:
        n = start

    def history(wrap):
        state, inherited, table = SimpleNamespace(n=start), Inherited(), collections.Counter()

        def body(x):
            state.n += 3
            inherited.n += 1
            table["down"] -= 2
            return x + 1

        step, seen = wrap(body), []
        for call in range(9):
            step(x)
            seen.append((state.n, inherited.n, table["down"]))
            if call == 4:
                state.n, table["down"] = start, 7
        return seen

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a float that is added to makes the body run eagerly
        assert history(compile) == history(lambda body: body)


def test_the_right_side_of_an_addition_in_place_is_guarded(x):
    state = SimpleNamespace(k=1)

    @compile(verify=False)
    def add(x):
        y = x + 0
        y += state.k
        return y

    assert [value(add(x)) for state.k in (1, 1, 5, 0.5, 1)] == [2, 2, 6, 1.5, 2]


def test_a_body_that_reads_back_what_it_printed_runs_eagerly(x):
    state = SimpleNamespace(k=1)

    @compile
    def scale(x):
        print(state.k, file=(text := io.StringIO()))
        return x * int(text.getvalue())

    assert [value(scale(x)) for state.k in (1, 1, 1, 5)] == [1, 1, 1, 5]


def collects(state, x):
    y = x * 2
    state.losses.append(y)
    state.rows["train"].append(row := {"x": x, "first": y[0], "tags": []})
    row["size"] = len(x)
    state.last_row = row
    state.sizes.append(len(x))
    state.recent.append(y + 1)
    state.recent.appendleft("left")
    state.both.extend([y, 1])
    return y


@pytest.mark.parametrize("verify", [False, True])
def test_replays_add_to_containers_as_eager_calls_do(one, verify):
    def history(step, place):
        state.losses, state.rows, state.sizes, state.both = [], {"train": []}, [], []
        state.recent = collections.deque(maxlen=3)
        for n in range(6):
            assert step(state, place(torch.full((1,), n))) is state.losses[-1]
            assert state.last_row is state.rows["train"][-1]
            state.last_row["tags"].append(n)
        return amonarch.fetch({**vars(state), "recent": [*state.recent], "x": x}).result()

    class State:
        pass

    state, x, (step, runs) = (
        State(),
        distribute(torch.ones(1), one),
        counted(collects, verify=verify),
    )
    expected = history(collects, lambda x: x)
    assert history(step, lambda x: distribute(x, one)) == expected and len(runs) == 1 + verify


def test_a_replay_adds_to_the_list_of_the_moment(x):
    tables = {"now": []}
    step = compile(lambda x: tables["now"].append(x + 1), verify=False)
    for _ in range(3):
        tables["now"].clear()
        tables = {"now": []}
        step(x), step(x)
        assert [*map(value, tables["now"])] == [2, 2]


def test_what_a_replay_cannot_add_is_added_by_an_eager_call(one, x):
    weight, losses, lazily, edited = distribute(torch.ones(1).requires_grad_(), one), [], [], []

    def edits(x):
        edited.append(0)
        edited[-1] = 5

    bodies = (
        lambda x: losses.append(x * weight),
        lambda x: lazily.extend(x * n for n in (1, 2)),
        edits,
    )
    for step in map(compile, bodies):
        for n in range(5):
            step(x * n)
    sum(losses).backward()
    assert value(weight.grad) == 10 and edited == [5] * 5
    assert [*map(value, lazily)] == [n * k for n in range(5) for k in (1, 2)]


def test_a_defaultdict_of_lists_collects_every_call(x):
    metrics = collections.defaultdict(list)
    step, runs = counted(lambda x: metrics["loss"].append(x * 2))
    for n in range(8):
        step(x * n)
    assert [*map(value, metrics["loss"])] == [*range(0, 16, 2)] and len(runs) == 2


def test_a_body_that_catches_a_refused_read_runs_eagerly(x):
    def scale(x):
        try:
            return x * float(x)
        except TypeError:
            return x

    step, numbers = compile(scale), itertools.count()
    assert [value(step(x * n)) for n in range(4)] == [0, 1, 4, 9]
    with pytest.raises(amonarch.UsageError, match=r"also reads `numbers`.*cannot be undone"):
        compile(lambda x: scale(x) * next(numbers))(x)


def test_files_and_queues_get_the_data_of_every_call(x, tmp_path):
    waiting = queue.SimpleQueue()
    with open(tmp_path / "log", "w") as file:
        for body in (lambda: file.write("a"), lambda: print(file=file), lambda: waiting.put(2)):
            step = compile(body)
            for _ in range(5):
                step()
    assert (tmp_path / "log").read_text() == "a" * 5 + "\n" * 5 and waiting.qsize() == 5


def logs(state):
    state.log.append(1)


def keeps_the_last(state):
    state.last.append(1)  # which leaves it as it was, the first time


@pytest.mark.parametrize("add", [logs, keeps_the_last])
def test_a_log_that_replays_left_behind_is_refused_by_name(x, add):
    state = SimpleNamespace(log=[], last=collections.deque([1], maxlen=1))
    tick = compile(lambda: add(state), verify=False)
    read = compile(lambda x: x * len(state.log) * sum(state.last), verify=False)
    read(x)
    tick()
    state.log.clear()  # so the recording of `read` fits again
    tick()
    for _ in range(2):
        with pytest.raises(amonarch.UsageError, match=r"reads `state\.(log|last)`.*outside"):
            read(x)


def test_a_log_that_a_body_reads_is_kept_up(x):
    seen = []
    note = compile(lambda: seen.append(1), verify=False)
    read = compile(lambda x: x * len(seen), verify=False)
    assert [(note(), value(read(x)))[1] for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_replay_adds_to_a_set_and_resets_a_count(x):
    dirty, state = set(), SimpleNamespace(n=0)

    def body():
        dirty.add("a")
        state.n += 1
        state.n = 0

    step, runs = counted(body)
    for state.n in range(4):
        dirty.clear()
        step()
        assert dirty == {"a"} and state.n == 0
    assert len(runs) == 1


def test_each_replay_makes_its_own_objects_and_shares_the_old(x):
    class Box:
        pass

    state, old = Box(), []

    def body(x):
        box = state.box = Box()
        box.items, box.old, box.y = [], old, x + 1
        state.items, state.old = box.items, old
        return box

    step, runs = counted(body, verify=True)
    for n in range(5):
        box = step(x * n)
        assert box is state.box and box.items is state.items and box.old is state.old is old
        assert box.items == [] and value(box.y) == n + 1
        box.items.append(n)
    assert len(runs) == 2


def test_a_returned_container_from_outside_has_this_calls_tensors(x):
    metrics, state = {}, SimpleNamespace()

    def body(x):
        metrics["y"], state.y = x + 1, x + 2
        return metrics, state

    step = compile(body)
    for n in range(4):
        table, space = step(x * n)
        assert (value(table["y"]), value(space.y)) == (n + 1, n + 2)


def test_a_body_gets_the_real_seed(x):
    step = compile(lambda x: x * torch.initial_seed())
    for seed in (1, 1, 1, 2):
        torch.manual_seed(seed)
        assert value(step(x)) == seed


def test_what_cannot_be_copied_is_made_by_each_call():
    def counter():
        calls = []
        return lambda: calls.append(1) or len(calls)

    state = SimpleNamespace()
    for make, use in [
        (lambda: torch.zeros(()), lambda made: made.add_(1).item()),
        (lambda: numpy.zeros(1), lambda made: numpy.add(made, 1, out=made).item()),
        (lambda: itertools.count(1), next),
        (counter, lambda made: made()),
    ]:
        step = compile(lambda make=make: setattr(state, "made", make()))
        assert [(step(), use(state.made))[1] for _ in range(5)] == [1] * 5


def test_a_cache_of_tensors_is_filled_and_then_replayed(x):
    table, rows = {}, []

    def in_a_dict(x):
        if x.shape not in table:
            table[x.shape] = x * 2
        return table[x.shape]

    def in_a_list(x):
        if not rows:
            rows.append(x * 2)
        return rows[0]

    by_size = functools.lru_cache(lambda size: x.new_full(size, 2))
    for mask in (in_a_dict, in_a_list, lambda x: by_size(x.shape)):
        step, runs = counted(lambda x, mask=mask: x * mask(x), verify=True)
        assert [value(step(x * n)) for n in range(1, 8)] == list(range(2, 16, 2))
        assert len(runs) == 3


def test_a_cache_that_is_turned_off_runs_its_function_once(x):
    numbers = itertools.count()
    draw = functools.lru_cache(maxsize=0)(lambda: next(numbers))
    step = compile(lambda x: x * draw(), verify=False)
    assert [value(step(x)) for _ in range(4)] == [0, 1, 2, 3]


def test_what_is_only_shown_does_not_stop_replays(x):
    bar = pytest.importorskip("tqdm").tqdm(file=io.StringIO())
    state, start = SimpleNamespace(n=0, epoch=0), time.time()

    def body(x):
        state.n += 1
        log.debug("step %d after %f s", state.n, time.time() - start)
        print(f"{state.epoch:3}: {state.n}", end="")
        bar.update()
        return x + 1

    step, runs = counted(body, verify=True)
    for state.epoch in range(6):
        assert value(step(x)) == 2
    assert len(runs) == 2
    assert value(compile(lambda x: x * bar.n * state.n)(x)) == 36


def test_what_is_shown_and_used_is_guarded(x):
    n = 0
    bodies = (
        lambda y: print(y.mul_(n).shape),
        lambda y: (print(kept := n), y.mul_(kept)),
        lambda y: print(y.mul_(n or 1).shape, n),
    )
    for body in bodies:
        step = compile(body, verify=False)
        for n in (1, 2, 3):
            step(y := x + 0)
            assert value(y) == n


def test_a_log_level_and_globals_in_c_are_guarded(x):
    for read, write, values in [
        (lambda: log.isEnabledFor(10), log.setLevel, (0, 10)),
        (lambda: logging.getLogger("compiled").getEffectiveLevel(), log.setLevel, (0, 10)),
        (torch.get_num_threads, torch.set_num_threads, (n := torch.get_num_threads(), n + 1)),
        (sys.getrecursionlimit, sys.setrecursionlimit, (n := sys.getrecursionlimit(), n + 1)),
    ]:
        step, runs = counted(lambda x, read=read: x * read())
        try:
            for setting in values * 2:
                write(setting)
                assert [value(step(x)) for _ in range(4)] == [read()] * 4
        finally:
            write(values[0])
        assert len(runs) <= 6  # of 16 calls; a logger fills a cache after each change


def test_arguments_may_hold_a_model_local_tensors_and_any_mapping(one, x):
    @dataclasses.dataclass
    class Batch:
        inputs: collections.UserDict
        lengths: torch.Tensor
        model: torch.nn.Module

    def body(batch):
        with torch.no_grad():
            return batch.model(batch.inputs["x"]) * batch.lengths[1].item()

    model = distribute(torch.nn.PReLU(), one)
    step, runs = counted(body)
    for n, length in enumerate((1, 1, 2, 1)):
        batch = Batch(collections.UserDict(x=x * n), torch.tensor([0, length]), model)
        assert value(step(batch)) == n * length
    assert len(runs) == 2
    with pytest.raises(amonarch.LocalTensor):
        step([torch.ones(2)])


def test_an_opaque_result_keeps_its_process_group(pair):
    group = pair.process_group("dp")
    keep = remote(lambda g: amonarch.OpaqueRef(g), propagate=lambda g: amonarch.OpaqueRef(None))
    step = compile(lambda: keep(group))
    with pair.activate():
        (held,) = keep(group).groups
        assert [step().groups for _ in range(4)] == [(held,)] * 4


def test_the_collectors_callbacks_are_not_taken_for_the_bodys_code(one):
    clock, bodies = {"time": 0.0}, []

    def timer(phase, info):
        clock["time"] += 0.5

    @amonarch.compile
    def step(x):
        bodies.append(None)
        cells = list(map(list, [()] * 3 * gc.get_threshold()[0]))  # in C, past the tracer
        return x + len(cells)

    x = amonarch.distribute(torch.zeros(()), one)
    gc.callbacks.append(timer)
    try:
        assert {step(x).item() for _ in range(5)} == {3 * gc.get_threshold()[0]}
    finally:
        gc.callbacks.remove(timer)
    assert len(bodies) == 2 and gc.isenabled()
