"""Writes a program a statement at a time, trying each on the model to learn what it has made."""

import ast
import contextlib
import itertools

import torch

from random_programs.model import FILE, FOLDS, Future, Loan, Model, Raises, Tensor
from random_programs.values import Unpredictable, changed

SHAPES = [(), (2,), (4,), (2, 2), (2, 3), (2, 3), (4, 2), (1, 2)]
DTYPES = [torch.int64, torch.int64, torch.float64, torch.float32]
LARGEST = 32

#: The steps that may be inside a function, with their weights there.
INNER_STEPS = {
    **{"make": 1, "op": 4, "view": 3, "write": 4, "overwrite": 2, "divide": 2, "remote": 3},
    **{"reduce": 3, "to_mesh": 2, "borrow": 2, "give_back": 1, "drop": 1, "call": 1},
}


class NoFit(Exception):
    """The program has nothing that this step could work on."""


class Writer:
    """Each public method is a kind of step. `random` is set before each."""

    def __init__(self):
        self.model = Model("coalesced")
        self.names = self.model.names
        self.lines, self.kinds = [], []
        self.functions = {}
        self.in_function = False
        self.random = self.focus = None
        self._numbers = itertools.count()
        self._mesh_names = {mesh: name for name, mesh in self.model.meshes.items()}

    def step(self, kind):
        for _ in range(5):
            with contextlib.suppress(NoFit):
                detail = getattr(self, kind)()
                self.kinds += [kind, *(f"{kind}: {item}" for item in detail or ())]
                return

    def _emit(self, line, stream=None):
        if stream not in (None, self.model.task.stream) and not self._chance(0.03):
            line = f"with {stream.name}.activate(): {line}"
        mark = len(self.model.undo)
        try:
            self.model.run(compile(line, FILE, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), self.names)
        except Raises as error:
            is_refusal = not error.names & {"RemoteException", "RanksDisagree"}
            if is_refusal and not self._chance(0.03 if self.in_function else 0.4):
                raise NoFit from None
        except Unpredictable:
            self.model.roll_back(mark)
            raise NoFit from None
        if not self.in_function:
            self.model.commit()
        self.lines.append(line)

    def _chance(self, probability):
        return self.random.random() < probability

    def _one_of(self, options):
        if not options:
            raise NoFit
        return self.random.choice(list(options))

    def _new(self, prefix="t"):
        return f"{prefix}{next(self._numbers)}"

    def _all(self, kind):
        return {name: value for name, value in self.names.items() if isinstance(value, kind)}

    def _tensor(self, fits=lambda tensor: True, write=False):
        """Mostly one that may be used, and often a recent, a borrowed or a failed one."""
        found = [pair for pair in self._all(Tensor).items() if fits(pair[1])]
        found = [pair for pair in found if pair[1].memory is self.focus] or found
        if not self._chance(0.3 if self.focus else 0.06):
            found = [pair for pair in found if not pair[1].objections(write)]
        if self._chance(0.25):
            found = [pair for pair in found if pair[1].claim.loan] or found
        elif self._chance(0.15):
            found = [pair for pair in found if any(pair[1].memory.faults.values())] or found
        return self._one_of(found[-3:] if self._chance(0.4) else found)

    def _beside(self, first, fits=lambda tensor: True, write=False):
        stray = self._chance(0.04)

        def is_near(tensor):
            return stray or (tensor.mesh is first.mesh and tensor.stream is first.stream)

        return self._tensor(lambda tensor: is_near(tensor) and fits(tensor), write)

    def _like(self, first, shape=None, write=False):
        """The name of a tensor with the place and dtype of `first`, made now if need be."""
        shape = tuple(first.shape if shape is None else shape)

        def fits(tensor):
            return tensor is not first and (tensor.shape, tensor.dtype) == (shape, first.dtype)

        with contextlib.suppress(NoFit):
            return self._beside(first, fits, write)[0]
        return self._spread(first.mesh, first.stream, shape, first.dtype)

    def _spread(self, mesh, stream, shape, dtype):
        name, what = self._new(), f"{shape}, {dtype}, {self.random.randrange(-5, 20)}"
        if mesh is self.model.task.mesh and self._chance(0.6):
            self._emit(f"{name} = fresh({what})", stream)
        else:
            self._emit(f"{name} = spread({self._mesh_names[mesh]}, {what})", stream)
        return name

    def _mesh(self):
        return self._one_of([*self._mesh_names, *[self.model.meshes["whole"]] * 3])

    def _stream(self):
        return self._one_of([*self.model.streams.values(), self.model.streams["main"]])

    def _plan(self):
        """The ranks on which a function may fail, and the odds."""
        ranks = self.random.sample(range(4), self._one_of([0, 1, 1, 1, 2, 4]))
        odds = self._one_of([2, 3, 5, 7] if self.in_function else [1, 1, 2])
        return f"{tuple(sorted(ranks))}, {odds}"

    def _selection(self, name, tensor):
        """A tensor or a slice of its mesh, and that mesh."""
        dims = [dim for dim in tensor.mesh.names if self._chance(0.35)]
        coords = {dim: self.random.randrange(tensor.mesh.sizes[dim]) for dim in dims}
        listed = ", ".join(f"{dim}={at}" for dim, at in coords.items())
        return f"{name}.slice_mesh({listed})" if coords else name, tensor.mesh.slice(**coords)

    def make(self):
        task, here = self.model.task, self._chance(0.5)
        mesh, stream = (task.mesh, task.stream) if here else (self._mesh(), self._stream())
        self._spread(mesh, stream, self._one_of(SHAPES), self._one_of(DTYPES))

    def op(self):
        name, tensor = self._tensor()
        if self._chance(0.5):
            forms = ["{}.neg()", "{}.clone()", "{}.mul(3)", "{}.add(7)", "{}.double()"]
            forms += ["{} - 7", "{} * 2.0"]
            forms += ["{}.sum(0)", "{}.flip(0)"] * (
                bool(tensor.shape) and tensor.dtype == torch.int64
            )
            source = self._one_of(forms).format(name)
        else:
            forms = ["{}.add({})", "{}.sub({})", "{}.mul({})", "{}.maximum({})"]
            forms += ["{} + {}", "{} - {}", "{} * {}"]
            forms += ["torch.cat([{}, {}])"] * (len(tensor.cells) <= 6 and bool(tensor.shape))
            source = self._one_of(forms).format(name, self._like(tensor))
        self._emit(f"{self._new()} = {source}", tensor.stream)

    def view(self):
        name, tensor = self._tensor()
        shape = tuple(tensor.shape)
        forms = [".detach()", *[".unsqueeze(0)"] * (len(shape) < 3)]
        forms += [f".expand({(2, *shape)})"] * (len(tensor.cells) <= 6 and len(shape) < 3)
        if shape:
            forms += [f"[{self.random.randrange(shape[0])}]"] * 2
            forms += ["[::2]", "[1:]"] * (shape[0] > 1) + [".unbind()"] * (shape[0] == 2)
        if len(shape) > 1:
            forms += [".transpose(0, 1)", f"[:, {self.random.randrange(shape[1])}]"] * 2
            forms += [".diagonal()"]
        form = self._one_of(forms)
        results = ", ".join(self._new() for _ in range(1 + (form == ".unbind()")))
        self._emit(f"{results} = {name}{form}", tensor.stream)

    def write(self):
        name, tensor = self._tensor(write=True)
        forms = [".add_(1)", ".mul_(2)", ".neg_()", ".add_({})", ".sub_({})"]
        # In a function, an assignment would make a global's name local.
        form = self._one_of(forms + [" += {}", " -= {}", " *= 2"] * (not self.in_function))
        self._emit(name + form.format(self._like(tensor) if "{" in form else ""), tensor.stream)

    def overwrite(self):
        name, tensor = self._tensor(write=True)
        forms = ["{0}.copy_({1})", "{0}.copy_({1})", "{0}.fill_(9)", "{0}.zero_()"]
        forms += [
            "torch.add({1}, 4, out={0})",
            *["{0}[0] = 6", "{0}[-1] = {2}"] * bool(tensor.shape),
        ]
        form = self._one_of(forms)
        source = (
            self._like(tensor, tensor.shape[1:] if "{2}" in form else None)
            if form.count("{") > 1
            else ""
        )
        self._emit(form.format(name, source, source), tensor.stream)

    def divide(self):
        """An op that fails on the ranks where the divisor has a zero."""
        in_place = self._chance(0.4)
        name, tensor = self._tensor(lambda tensor: tensor.dtype == torch.int64, in_place)
        modulus = len(tensor.cells) * self._one_of([2, 4, 8]) + 1
        divisor = f"{self._like(tensor)}.remainder({modulus})"
        line = f"{name}.floor_divide_" if in_place else f"{self._new()} = {name}.floor_divide"
        self._emit(f"{line}({divisor})", tensor.stream)

    def remote(self):
        kind = self._one_of(
            ["risky", "risky", "risky_pair", "risky_write", "risky_update", "risky_view"]
        )
        name, tensor = self._tensor(write=kind in ("risky_write", "risky_update"))
        if kind in ("risky_pair", "risky_write"):
            name += f", {self._beside(tensor)[0]}"
        results = self._new("f" if kind == "risky_write" else "t")
        results += f", {self._new()}" * (kind == "risky_pair")
        self._emit(f"{results} = {kind}({name}, {self._plan()})", tensor.stream)
        return [kind]

    def reduce(self):
        form = self._one_of(["new", "new", "reduce_", "out=", "tree", "tree reduce_"])
        in_place = "reduce_" in form
        name, tensor = self._tensor(write=in_place)
        folds = [fold for fold in FOLDS if tensor.dtype == torch.int64 or fold[0] != "b"]
        reduction, mesh = self._one_of([*folds, "sum", "stack", "stack"]), tensor.mesh
        dims = self._one_of([*mesh.names, *mesh.names, (), mesh.names[::-1]])
        size = mesh.sizes.get(dims)
        scatter = tensor.shape[:1] == (size,) and self._chance(0.5)
        shape = (*[size] * (reduction == "stack"), *tensor.shape[scatter:])
        if None in shape or torch.Size(shape).numel() > LARGEST or len(shape) > 3:
            raise NoFit
        options = f"{dims!r}, {reduction!r}" + ", scatter=True" * scatter
        if form == "new":
            line = f"{self._new()} = {name}.reduce({options})"
        elif form == "reduce_":
            line = f"{name}.reduce_({options})"
        elif form == "out=":
            line = f"{name}.reduce({options}, out={self._like(tensor, shape, write=True)})"
        else:
            both = f"[{name}, {self._beside(tensor, lambda t: len(t.cells) <= 8, in_place)[0]}]"
            start = "reduce_" if in_place else f"{self._new()}, {self._new()} = reduce"
            line = f"{start}({both}, {options})"
        self._emit(line, tensor.stream)
        return [form, reduction, *["all-to-all" if reduction == "stack" else "scatter"] * scatter]

    def to_mesh(self):
        name, tensor = self._tensor()
        if self._chance(0.3):  # or few failures would cross to another rank
            given, name = name, self._new()
            self._emit(f"{name} = risky({given}, {self._plan()})", tensor.stream)
        source, mesh = self._selection(name, tensor)
        target = self._one_of(
            [
                its_name
                for other, its_name in self._mesh_names.items()
                if all(other.sizes.get(dim, 1) == size for dim, size in mesh.sizes.items())
            ]
        )
        target += f", {self._stream().name}" * self._chance(0.4)
        if self._chance(0.2):
            both = f"[{source}, {self._beside(tensor)[0]}]"
            self._emit(f"{self._new()}, {self._new()} = to_mesh({both}, {target})", tensor.stream)
        else:
            self._emit(f"{self._new()} = {source}.to_mesh({target})", tensor.stream)

    def borrow(self):
        mutable = self._chance(0.5)
        name, tensor = self._tensor(write=mutable)
        stream = self._one_of(self.model.streams)
        self._emit(f"{self._new()}, {self._new('b')} = {stream}.borrow({name}, mutable={mutable})")
        if self._chance(0.6):
            self.step(self._one_of(["op", "view", "reduce", "write", "remote", "divide"]))
        return ["mutable" if mutable else "shared", *["onward"] * bool(tensor.claim.loan)]

    def give_back(self):
        loans = self._all(Loan)
        name = self._one_of([name for name in loans if loans[name].is_out or self._chance(0.1)])
        self._emit(f"{name}.drop()")

    def drop(self):
        own = self.model.call.claims if self.in_function and self._chance(0.95) else None
        self._emit(f"{self._tensor(lambda t: own is None or t.claim in own)[0]}.drop()")

    def forget(self):
        """Leaves something to the garbage collector."""
        self._emit(f"del {self._one_of(self._all(Tensor | Future | Loan))}")

    def fetch(self):
        name, tensor = self._tensor()
        kind = self._one_of(["fetch_all", "fetch_shard", "ready", "later", "probe", "tolist"])
        source, mesh = self._selection(name, tensor) if kind[0] in "fr" else (name, tensor.mesh)
        coords = {dim: self.random.randrange(size) for dim, size in mesh.sizes.items()}
        if kind == "tolist":
            self._emit(f"{self._new('v')} = {name}.{'tolist' if tensor.shape else 'item'}()")
            return [kind]
        arguments = {
            "fetch_all": source,
            "fetch_shard": ", ".join([source, *(f"{dim}={at}" for dim, at in coords.items())]),
            "ready": f"[{source}, {self._tensor()[0]}]",
            "later": f"{name}, {self._plan()}",
            "probe": f"{name}, {self._plan()}, shard={coords}",
        }
        stream = tensor.stream if kind in ("later", "probe") else None
        self._emit(f"{self._new('f')} = {kind}({arguments[kind]})", stream)
        if self._chance(0.3):
            self.step(self._one_of(["wait", "cancel"]))
        return [kind]

    def wait(self):
        name = self._one_of(list(self._all(Future))[-2:])
        is_handle = isinstance(self.names[name].value, Tensor)
        self._emit(f"{self._new('t' if is_handle else 'v')} = await {name}")

    def cancel(self):
        name = self._one_of(list(self._all(Future))[-2:])
        if self._chance(0.4):
            self._emit(f"await abandon({name})")
            return ["a waiter"]
        self._emit(f"{name}.cancel()")
        self._emit(f"del {name}")
        return ["a future"]

    def task(self):
        self._emit(f"switch({self.random.randrange(3)})")
        if self._chance(0.5) and not self.model.task.block:
            self._emit(f"use({self._mesh_names[self._mesh()]}, {self._stream().name})")

    def coalesce(self):
        """A block of a few steps. Other tasks may run while it is open."""
        number = next(
            number for number, task in self.model.tasks.items() if task is self.model.task
        )
        shared = self._chance(0.4)
        self._emit("begin()")
        for _ in range(self.random.randint(1, 5)):
            if shared and self._chance(0.5):
                self._emit(f"switch({self._one_of([number, (number + 1) % 3])})")
            self.step(self._one_of([*INNER_STEPS, "borrow", "give_back", "forget", "fetch"]))
        if (
            self._chance(0.15)
            and len(self.model.task.block.logs if self.model.task.block else ()) < 2
        ):
            self.step("coalesce")
        if shared:
            self._emit(f"switch({number})")
        ending = self._one_of(["end", "end", "abort"])
        self._emit(f"{ending}()")
        return [ending, *["beside another task"] * shared]

    def contend(self):
        """Two tasks borrow, use and drop one tensor, while one of them has a block open."""
        if any(task.block for task in self.model.tasks.values()):
            raise NoFit
        first, second = self.random.sample(range(3), 2)
        steps = ["borrow", "borrow", "give_back", "give_back", "op", "op", "write", "view", "drop"]
        with changed(self, "focus", self._tensor()[1].memory):
            for kind in self.random.choices(steps[:5], k=2):
                self.step(kind)
            for line in (f"switch({first})", "begin()"):
                self._emit(line)
            for number in self._one_of([(second, first), (second, first, first)]):
                for kind in self.random.choices(steps, k=self.random.randint(1, 2)):
                    self.step(kind)
                self._emit(f"switch({number})")
            self._emit(self._one_of(["end()", "abort()"]))
            for kind in ("give_back", "write"):
                self.step(kind)

    def define(self):
        """A function whose body is written by playing its first call."""
        arguments = [self._tensor() for _ in range(self.random.randint(0, 2))]
        parameters = {self._new("a"): tensor for _, tensor in arguments}
        hidden = {name for name, _ in arguments if self._chance(0.8)}
        outside = {name for name in self.names if name not in hidden}
        scope = {n: v for n, v in self.names.items() if n in outside and not isinstance(v, Loan)}
        scope |= parameters
        body, results = [], []

        def play():
            for kind in self.random.choices(list(INNER_STEPS), INNER_STEPS.values(), k=length):
                self.step(kind)
            for name, loan in reversed(self._all(Loan).items()):
                if loan.is_out and self._chance(0.98):
                    with contextlib.suppress(NoFit):
                        self._emit(f"{name}.drop()")
            usable = [n for n, tensor in self._all(Tensor).items() if not tensor.objections()]
            results.extend(n for n in usable if self._chance(0.05 if n in outside else 0.6))

        length = self.random.randint(1, 5)
        inside = changed(self, "in_function", True)
        with changed(self, "names", scope), changed(self, "lines", body), inside:
            self.model.block(play)()
        self.model.roll_back()
        name = self._new("g")
        body.append(f"return [{', '.join(results)}]")
        self._emit("\n    ".join([f"@block\ndef {name}({', '.join(parameters)}):", *body]))
        self.functions[name] = (arguments, len(results))
        self._call(name, self._one_of([3, 3, 4]))

    def call(self):
        self._call(self._one_of(self.functions), 1)

    def _call(self, function, times):
        arguments, count = self.functions[function]
        for left in reversed(range(times)):
            with contextlib.suppress(NoFit) if times > 1 else contextlib.nullcontext():
                names = [
                    self._like(tensor) if name not in self.names or self._chance(0.25) else name
                    for name, tensor in arguments
                ]
                # Other values make other calls fail.
                if names and self._chance(0.5):
                    with contextlib.suppress(NoFit):
                        self._emit(f"{names[0]}.add_(1)", arguments[0][1].stream)
                kept = count and (not left or self._chance(0.25))
                results = f"[{', '.join(self._new() for _ in range(count))}] = " if kept else ""
                self._emit(f"{results}{function}({', '.join(names)})")
