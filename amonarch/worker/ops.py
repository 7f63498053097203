"""Runs an op and holds it to its `OpSpec`.

The first calls are checked in full. What they show is then written into a few lines of Python,
which eager calls and replays both use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from amonarch.protocol.commands import (
    Input,
    OpSpec,
    Output,
    Scalar,
    Seed,
    fill_arguments,
    flatten_returns,
    structure_of,
)
from amonarch.protocol.metadata import Meta
from amonarch.protocol.op_commands import OpCommand, pack_op, unpack_op
from amonarch.protocol.replies import Failure
from amonarch.shipping.generators import reseed
from amonarch.shipping.op_names import load_op
from amonarch.torch_compat.operators import OpOverload, schema_of, takes_keyword
from amonarch.torch_compat.settings import DEFAULT_DTYPE, NAMES
from amonarch.torch_compat.tensors import storage_key
from amonarch.worker import bindings, rng, settings
from amonarch.worker.context import Context
from amonarch.worker.devices import Device

_CHECKED_CALLS = 2
# After one of these, autograd copies a view's whole history into each view of it, unless detached.
_CHAINED_VIEWS = ("aten._conj.", "aten._neg_view.", "aten.view_as_real.", "aten.view_as_complex.")

Namer = Callable[[object], str]


class Op:
    """`run(env, command)` is the short path. It assumes that no input has failed, and may raise."""

    def __init__(self, context: Context, spec: OpSpec) -> None:
        self.spec = spec
        self.promised = [output for output in spec.outputs if output is not None]
        self._fresh = [at for at, output in enumerate(self.promised) if output.storage is None]
        self.run: Callable[[dict[int, torch.Tensor], OpCommand], None] = self._run_checked
        self.calls = 0
        self._context = context
        self._op: OpOverload | None = None
        self._kernel: Callable[..., object] | None = None
        #: What the op returns, as a format such as `[{}, [{}, {}]]`.
        self._returns = ""
        self._needs_checks = spec.random
        self._kwargs, self._settings = spec.kwargs, spec.settings

    @property
    def keeps_its_promise(self) -> bool:
        """Whether its first calls have shown that its results need no more checks."""
        return self._kernel is not None

    def run_doubted(self, env: dict[int, torch.Tensor], command: OpCommand) -> None:
        """The path for when some value on this worker is in doubt, or has failed."""
        spec, context = self.spec, self._context
        table, outer = context.poison.doubts, context.doubts
        _, results, refs, _, _ = unpack_op(command, spec)
        inputs = read = [env[ref] for ref in refs]
        if spec.overwrites:
            read = [tensor for at, tensor in enumerate(inputs) if at not in spec.overwrites]
        doubts = table.about(read)
        context.doubts = outer | doubts if outer else doubts
        if context.poison.marks:
            self._run_guarded(env, command)
        else:
            try:
                self.run(env, command)
            except BaseException as error:
                self.fail(env, command, context.fail(error))
            else:
                for position in spec.overwrites:
                    table.overwritten(inputs[position])
        context.doubts = outer
        if doubts:
            made = [env[results[at]] for at in self._fresh]
            table.cast(doubts, made + [inputs[at] for at in spec.writes] if spec.writes else made)

    def _run_guarded(self, env: dict[int, torch.Tensor], command: OpCommand) -> None:
        spec, poison = self.spec, self._context.poison
        inputs = [env[ref] for ref in unpack_op(command, spec).inputs]
        read = (
            tensor
            for position, tensor in enumerate(inputs)
            if position not in spec.overwrites or tensor.is_meta
        )
        failure = poison.first(read)
        only_views = not spec.writes and all(out.storage is not None for out in self.promised)
        if failure is None or (only_views and self.promised):
            try:
                self.run(env, command)
            except BaseException as error:
                failure = failure or self._context.fail(error)
            else:
                for position in spec.overwrites:
                    poison.heal(inputs[position])
                return
        self.fail(env, command, failure)

    def fail(
        self, env: dict[int, torch.Tensor] | dict[int, object], command: OpCommand, failure: Failure
    ) -> None:
        _, results, inputs, _, _ = unpack_op(command, self.spec)
        poison = self._context.poison
        for position in self.spec.writes:
            poison.mark(env[inputs[position]], failure)
        for ref, output in zip(results, self.promised, strict=True):
            env[ref] = poison.filler(output.meta, failure)

    def _run_checked(self, env: dict[int, torch.Tensor], command: OpCommand) -> None:
        _, results, inputs, scalars, seed = unpack_op(command, self.spec)
        made = self.call([env[ref] for ref in inputs], scalars, seed)
        env.update(zip(results, made, strict=True))
        if self.calls >= _CHECKED_CALLS and self._kernel is not None:
            self.run = self._generate()

    def call(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[object], seed: Seed | None
    ) -> list[torch.Tensor]:
        spec = self.spec
        if self._op is None:
            self._op = self._load()
        args, kwargs = fill_arguments((spec.args, self._kwargs), inputs, scalars)
        if seed is not None:
            returned = self._call_seeded(self._op, args, kwargs, inputs, seed)
        else:
            returned = self._prepared(self._op)(*args, **kwargs)
        results = self._conform(flatten_returns(returned), inputs)
        self.calls += 1
        if self.calls == _CHECKED_CALLS and not self._needs_checks:
            self._returns = repr(structure_of(returned)).replace("None", "{}")
            self._kernel = self._prepared(bindings.fastest(self._op, args, kwargs))
        return results

    def _prepared(self, kernel: Callable[..., Any]) -> Callable[..., object]:
        if self.spec.name.startswith(_CHAINED_VIEWS):
            return lambda tensor: kernel(tensor).detach()
        device = self._context.device
        if device.asynchronous and self._op is not None and _may_not_block(self._op):
            kernel = _landing(kernel, device)
        return settings.under(self._settings, kernel)

    def _load(self) -> OpOverload:
        spec = self.spec
        op = load_op(spec.name, spec.source)
        is_factory = not spec.inputs and spec.source is None and len(self.promised) == 1
        if DEFAULT_DTYPE in spec.settings.values and is_factory and takes_keyword(op, "dtype"):
            # It then leaves the default alone, which another stream may be using.
            self._kwargs = spec.kwargs | {"dtype": self.promised[0].meta.dtype}
            self._settings = spec.settings.only({*NAMES} - {DEFAULT_DTYPE})
        return op

    def _call_seeded(
        self,
        op: OpOverload,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        inputs: Sequence[torch.Tensor],
        seed: Seed,
    ) -> object:
        value = rng.seed_for(self._context.rank, seed)
        if self.spec.source is not None:  # a user's code, which may run for long
            seeded = rng.seeded_function(value, self._context.device.type)
            with settings.for_function(self._settings, self._context.shared.stall_after), seeded:
                return op(*args, **kwargs)
        device = self.promised[0].meta.device if self.promised else inputs[0].device.type
        overload = rng.with_generator(op)
        shared = self._context.draws.get(seed[0]) if device == "cuda" else None
        if overload is None:
            drawing = rng.as_default(shared) if shared else rng.seeded_kernel(value, device)
            return settings.under(self._settings, drawing(op))(*args, **kwargs)
        generator = shared or reseed(self._context.generator(device), value)
        args, kwargs = rng.pass_generator(overload, args, kwargs, generator)
        return settings.under(self._settings, overload)(*args, **kwargs)

    def _conform(
        self, returned: list[torch.Tensor | None], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Gives each result the layout that the controller predicted, by a copy if need be."""
        spec, results = self.spec, []
        taken = {storage_key(tensor) for tensor in inputs}
        for position, output in enumerate(spec.outputs):
            if output is None:
                continue
            tensor = returned[position]
            if tensor is None:  # a gradient that nobody asked for
                conformed = output.meta.empty().zero_()
            elif position in spec.unchecked:
                conformed = tensor
            else:
                conformed = self._conform_one(tensor, output, taken)
            self._needs_checks |= conformed is not tensor
            results.append(conformed)
        return results

    def _conform_one(self, tensor: torch.Tensor, output: Output, taken: set[int]) -> torch.Tensor:
        meta, found = output.meta, Meta.of(tensor)
        if (found.shape, found.dtype) != (meta.shape, meta.dtype):
            raise RuntimeError(
                f"{self.spec.name} gave a tensor of {found}, but its fake kernel promised {meta}. "
                "Correct the fake kernel, or call the op in a remote function"
            )
        if output.storage is not None:
            if found.stride == meta.stride:
                return tensor
            return tensor.as_strided(meta.shape, meta.stride)
        storage = storage_key(tensor)
        if storage in taken or tensor.storage_offset() or not found.same_flags(meta):
            return copy_as(tensor, meta)
        taken.add(storage)
        return relayout(tensor, meta)

    def source(
        self,
        results: Sequence[str],
        inputs: Sequence[str],
        scalars: Sequence[str],
        seed: str,
        name: Namer,
    ) -> str:
        """One line of Python that runs the op. `name` gives the name of a constant."""
        spec = self.spec
        if self._kernel is None:
            arguments = f"[{', '.join(inputs)}], [{', '.join(scalars)}], {seed}"
            return f"[{', '.join(results)}] = {name(self.call)}({arguments})"

        def text(value: object) -> str:
            if isinstance(value, Input):
                return inputs[value.position]
            if isinstance(value, Scalar):
                return scalars[value.position]
            if isinstance(value, list) and any(isinstance(v, Input | Scalar) for v in value):
                return f"[{', '.join(map(text, value))}]"
            return name(value)

        listed = [*map(text, spec.args), *(f"{k}={text(v)}" for k, v in self._kwargs.items())]
        line = f"{name(self._kernel)}({', '.join(listed)})"
        if results:
            names = iter(results)
            targets = ["_" if output is None else next(names) for output in spec.outputs]
            line = f"{self._returns.format(*targets)} = {line}"
            if None in spec.outputs:
                line += "; del _"
        if spec.scalars and torch.Tag.pointwise not in self._op.tags:  # type: ignore[union-attr]
            # A kernel may take another path, with another layout, for another scalar.
            for result, output in zip(results, self.promised, strict=True):
                if output.storage is None and not spec.unchecked:
                    line += f"; {result} = {name(relayout)}({result}, {name(output.meta)})"
        return line

    def _generate(self) -> Callable[[dict[int, torch.Tensor], OpCommand], None]:
        spec = self.spec
        constants: dict[str, Any] = {}

        def name(value: object) -> str:
            constants[key := f"c{len(constants)}"] = value
            return key

        results = [f"r{i}" for i in range(len(self.promised))]
        inputs = [f"i{i}" for i in range(spec.inputs)]
        scalars = [f"s{i}" for i in range(spec.scalars)]
        fields = pack_op("_", [f"{result}_ref" for result in results], inputs, scalars)
        lines = [
            f"[{', '.join(fields)}] = command",
            self.source(results, [f"env[{i}]" for i in inputs], scalars, "None", name),
            *(f"env[{result}_ref] = {result}" for result in results),
        ]
        text = "def run(env, command):\n    " + "\n    ".join(lines)
        exec(_compiled(text), constants)
        return constants.pop("run")  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, __file__, "exec")


def _may_not_block(op: OpOverload) -> bool:
    return any(argument.name == "non_blocking" for argument in schema_of(op).arguments)


def _landing(copy: Callable[..., object], device: Device) -> Callable[..., object]:
    """A copy with `non_blocking=True`, after which the next command may use its host side."""

    def run(*args: object, **kwargs: object) -> object:
        if not (kwargs.get("non_blocking") or args[-1] is True):
            return copy(*args, **kwargs)
        tensors = (each for each in flatten_returns([args]) if isinstance(each, torch.Tensor))
        if any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            # Torch changes the sign on the host without waiting for the copy, so this one blocks.
            if args[-1] is True:
                return copy(*args[:-1], False, **kwargs)
            return copy(*args, **kwargs | {"non_blocking": False})
        result = copy(*args, **kwargs)
        device.land(flatten_returns([args, result]))
        return result

    return run


def relayout(tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
    stride = tensor.stride()
    if stride == meta.stride:
        return tensor
    if meta.same_layout(stride):
        return tensor.as_strided(meta.shape, meta.stride)
    return copy_as(tensor, meta)


def copy_as(tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
    """A copy with exactly this layout, even one that repeats elements."""
    copy = meta.empty()
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in meta.stride)
    copy[once].copy_(tensor[once])
    return copy
