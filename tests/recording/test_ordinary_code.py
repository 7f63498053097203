"""Code that was written with no thought of recording: optimizers, stock models, `torch.compile`."""

import contextlib
import copy
import functools
import math
import threading

import pytest
import torch
from torch import nn, optim

import amonarch
from amonarch import compile, distribute, inspect

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 2, bias=False))


class Training:
    def __init__(self, make_optimizer, mesh=None, inside=False, device="cpu", **options):
        self.model = distribute(small_model(), mesh) if mesh else small_model().to(device)
        self.scope = mesh.activate if inside else contextlib.nullcontext
        with self.scope():
            self.optimizer = make_optimizer(self.model.parameters())
        self.scheduler = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 30)
        self.mesh, self.device, self.bodies = mesh, device, []
        self.call = compile(self.body, **options) if mesh else self.body

    def body(self, x):
        self.bodies.append(None)
        self.model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count, call=None):
        for x in torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(count)):
            x = distribute(x, self.mesh) if self.mesh else x.to(self.device)
            with self.scope():
                (call or self.call)(x)
            self.scheduler.step()
        state = self.model.state_dict(), self.optimizer.state_dict()["state"]
        return inspect(state) if self.mesh else state


def assert_close(ours, local):
    torch.testing.assert_close(ours, local, rtol=1e-5, atol=1e-7, check_device=False)


@pytest.mark.parametrize(
    ("inside", "foreach"), [(False, None), slow(True, None), slow(False, True), (True, True)]
)
@pytest.mark.parametrize(
    ("kind", "options", "bodies"),
    [
        (optim.Adam, {}, 3),
        (optim.AdamW, {"amsgrad": True}, 3),
        (optim.NAdam, {}, 3),
        (optim.RAdam, {}, 5),  # it takes another branch after five steps
        (optim.ASGD, {}, 3),
        slow(optim.Adam, {"weight_decay": 0.1, "maximize": True}, 3),
        slow(optim.Adamax, {}, 3),
        slow(optim.Adagrad, {"lr_decay": 0.1}, 2),
        slow(optim.Adadelta, {}, 3),
        slow(optim.RMSprop, {"momentum": 0.9, "centered": True}, 3),
        slow(optim.Rprop, {}, 3),
        slow(optim.SGD, {"momentum": 0.9, "nesterov": True}, 3),
    ],
)
def test_an_optimizer_records_and_equals_local_torch(one, kind, options, bodies, inside, foreach):
    make = functools.partial(kind, lr=0.01, foreach=foreach, **options)
    ours = Training(make, one, inside)
    # Centered RMSprop makes much of the difference between a GPU's rounding and the CPU's.
    assert_close(ours.steps(12), Training(make, device=one.device).steps(12))
    assert len(ours.bodies) == bodies


@pytest.mark.parametrize(
    ("kind", "foreach"), [(optim.Adagrad, True), (optim.AdamW, True), (optim.ASGD, False)]
)
def test_an_eager_optimizer_may_step_on_both_sides_of_activate(one, kind, foreach):
    make = functools.partial(kind, lr=0.01, foreach=foreach)
    ours, local = Training(make, one), Training(make)
    for ours.scope in (contextlib.nullcontext, one.activate, contextlib.nullcontext):
        assert_close(ours.steps(2, ours.body), local.steps(2))


def step_eagerly(run):
    run.steps(2, run.body)


def reload(run):
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def overwrite_a_count(run):
    count = next(iter(run.optimizer.state.values()))["step"]
    count.copy_(run.model[0].weight.detach().abs().sum().ceil())


def roll_back_a_block(run):
    if run.mesh:
        x = distribute(torch.ones(3, 4), run.mesh)
        with contextlib.suppress(KeyError), amonarch.coalescing():
            run.call(x)
            raise KeyError


@pytest.mark.parametrize("change", [step_eagerly, reload, overwrite_a_count, roll_back_a_block])
def test_the_count_of_steps_stays_right(one, change):
    outcomes = []
    for run in (Training(optim.AdamW, one), Training(optim.AdamW)):
        run.steps(4)
        change(run)
        outcomes.append(run.steps(3))
    assert_close(*outcomes)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "scale",
    [math.sqrt, lambda n: 1 + (n % 3 == 0), lambda n: 1 + (float(n) > 4), lambda n: int(n)],
    ids=["math", "modulo", "float", "int"],
)
def test_whatever_an_optimizer_does_with_its_count_takes_effect(one, scale, verify):
    class Counting(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                if not self.state[p]:
                    self.state[p]["step"] = torch.tensor(0.0)
                count = self.state[p]["step"].add_(1).item()
                p.sub_(p.grad, alpha=self.param_groups[0]["lr"] * scale(count))

    make = functools.partial(Counting, defaults={"lr": 0.1})
    assert_close(Training(make, one, verify=verify).steps(9), Training(make).steps(9))


def test_an_optimizer_that_reads_its_weights_is_refused(one):
    with pytest.raises(amonarch.UsageError, match="step this optimizer after each call"):
        Training(optim.Adafactor, one).steps(2)


def test_a_body_that_asks_whether_it_is_compiled_records(one):
    seen = []

    @compile
    def masked(x, mask):
        seen.append(None)
        if not torch.compiler.is_compiling() and mask.all():
            return x + 0
        return x * mask

    for mask in torch.tensor([[1, 1], [1, 0], [0, 1], [1, 1]]):
        assert inspect(masked(*distribute((torch.ones(2), mask), one))).tolist() == mask.tolist()
    assert len(seen) == 2 and not torch.compiler.is_compiling()


def test_other_threads_are_not_told_of_a_recording(one):
    answers, x = [], distribute(torch.ones(1), one)

    def ask():
        answers.append(torch.compiler.is_compiling())

    @compile
    def body():
        if not torch.compiler.is_compiling():
            x.item()
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()

    body()
    assert answers == [False]


def test_a_check_of_a_tensor_is_made_at_each_replay(one):
    @compile
    def root(x):
        torch._check_tensor_all(x >= 0)
        return x.sqrt()

    for _ in range(4):
        assert inspect(root(distribute(torch.full((2,), 4.0), one))).tolist() == [2, 2]
    # On a GPU the check is a kernel's, as under `torch.compile`, and that ends the worker.
    on_cpu = one.device.type == "cpu"
    kind, words = (amonarch.RemoteException, "check") if on_cpu else (amonarch.WorkerLost, "assert")
    with pytest.raises(kind, match=words):
        inspect(root(distribute(-torch.ones(2), one)))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("options", [{}, {"fullgraph": True, "backend": "eager"}])
def test_torch_compile_gives_the_right_values(one, options, inside):
    local, x = small_model(), torch.randn(3, 4)
    model, remote = distribute((copy.deepcopy(local), x), one)
    module = torch.compile(model, **options)
    function = torch.compile(lambda: module(remote).sin().sum(), **options)
    recorded = compile(lambda x: module(x).detach())
    with one.activate() if inside else contextlib.nullcontext():
        function().backward()
        outputs = [module(remote), *(recorded(remote) for _ in range(3))]
        model[1] = nn.Identity()
        changed = recorded(remote)
    local(x).sin().sum().backward()
    assert_close(inspect(outputs), [local(x)] * 4)
    assert_close(inspect(model[0].weight.grad), local[0].weight.grad)
    assert_close(inspect(changed), local[2](local[0](x)))


def test_torch_compile_still_compiles_local_code(one):
    graphs, hidden = [], distribute(torch.ones(2), one)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def find():
        return hidden

    double = torch.compile(lambda x: x * 2, backend=backend)
    for _ in range(2):
        assert inspect(double(hidden)).tolist() == double(torch.ones(2)).tolist() == [2, 2]
    assert inspect(torch.compile(lambda: find() * 3, backend=backend)()).tolist() == [3, 3]
    assert len(graphs) == 1


def test_a_compiled_step_goes_on_from_a_checkpoint(one, tmp_path):
    ours, local = Training(optim.AdamW, one), Training(optim.AdamW)
    ours.steps(4), local.steps(4)
    parts = (ours.model, ours.optimizer, ours.scheduler)
    amonarch.save([part.state_dict() for part in parts], tmp_path / "saved").result()
    ours.steps(3)
    states = amonarch.load(tmp_path / "saved", one).result()
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    ours.bodies.clear()
    assert_close(ours.steps(5), local.steps(5))
    assert len(ours.bodies) <= 2
