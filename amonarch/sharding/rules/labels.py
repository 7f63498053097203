"""The one mechanism of the rules: label an op's dimensions as einsum does, and solve for spreads.

Dimensions with one label are split together, in the same proportion, or not at all. Their sizes
may differ: 44 tokens and 11 rows, or 8 query heads and 2 key heads. Splitting a label that a
result lacks leaves that result partial. A dimension with no label is never split.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from amonarch.handles.place import laid_out_like
from amonarch.handles.spread import Copies, Partial, Relation, Split, Spread, part_shape
from amonarch.sharding.rules.calls import OpCall
from amonarch.sharding.rules.strategies import OnParts, Operand
from amonarch.torch_compat.operators import OpOverload

EQUAL = Copies.EQUAL
_REDUCIBLE = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


class Factor(NamedTuple):
    label: Hashable
    size: int


#: For each dimension a label, `None`, or a list of the `Factor`s that it is the flattening of.
#: Dimensions past the end have no label.
Dims = Sequence[Hashable | list[Factor]]


@dataclass(slots=True)
class Labels:
    inputs: Mapping[Operand, Dims]
    #: For each flat result; the last also serves the rest. `None` is a result that is never
    #: split or partial, such as a kernel's seed.
    results: Sequence[Dims | None]
    reduction: str = "sum"
    #: What padding must hold to leave the reduction unchanged.
    neutral: float = 0
    #: What padding must hold for the kernel to accept it. `None` if it is never read.
    fills: Mapping[Operand, float | None] = field(default_factory=dict)
    #: If all these are partial sums, the results are too.
    linear: Collection[Operand] = ()
    #: The op only rearranges, so that any pending reduction can wait.
    rearranges: bool = False
    #: The op multiplies by a number of the call.
    scales: bool = False
    #: These are added to the reduction, so only one rank may count them.
    addends: Collection[Operand] = ()
    #: The op reads only their shapes.
    unread: Collection[Operand] = ()
    #: These stay as they are, like parameters.
    pinned: Collection[Operand] = ()
    #: Labels that at most one mesh dimension may split, so that padding lies past the whole's end.
    once: Collection[Hashable] = ()
    #: Whether the kernel may see padding at all.
    pads: bool = True
    #: Labels along which it may not.
    even: Collection[Hashable] = ()
    #: The argument that gives the first result's shape.
    sized_by: str | None = None
    op: OpOverload | None = None
    replaced: Mapping[str, object] = field(default_factory=dict)


class _Cut(NamedTuple):
    """One mesh dimension shortens the label's dimensions from `before` units to `after`."""

    label: Hashable
    before: int
    after: int


_Way = _Cut | Partial | Copies
_Factors = list[list[Factor]]


def solve(call: OpCall, labels: Labels) -> OnParts:
    problem = _Problem(call, labels, call.operands, [r and r.shape for r in call.results])
    inputs, fills, outputs = problem.spreads()
    replaced = dict(labels.replaced)
    if labels.sized_by is not None:
        replaced[labels.sized_by] = shape = list(
            part_shape(call.result.shape, outputs[0], call.sizes)
        )
        if "stride" in call.arguments and tuple(shape) != call.result.shape:
            replaced["stride"] = list(laid_out_like(call.result, shape).stride)
    scales = labels.scales and any(isinstance(way, Partial) for way in problem.ways)
    op = labels.op or call.op
    return OnParts(op, inputs, fills, outputs, replaced, scales, problem.gathers)


def solve_each(call: OpCall, groups: Sequence[Labels]) -> OnParts:
    """For an op on lists, which is one op for each position. Other operands are wanted whole."""
    whole = call.whole
    wanted: dict[Operand, tuple[Spread, float | None]] = {}
    outputs, gathers, solved = [], False, {}
    for labels in groups:
        # An optimizer has hundreds of tensors, in a few shapes.
        key = tuple((x.meta, x.spread, x.parameter) for x in labels.inputs)
        if key not in solved:
            shape = _broadcast_shape(labels.inputs)
            problem = _Problem(call, labels, list(labels.inputs), [shape])
            solved[key] = problem.spreads()
            gathers |= problem.gathers
        inputs, fills, (output,) = solved[key]
        wanted.update(zip(labels.inputs, zip(inputs, fills, strict=True), strict=True))
        outputs.append(output)
    inputs, fills = zip(*(wanted.get(x, (whole, None)) for x in call.operands), strict=True)
    if len(outputs) != len(call.results):
        outputs = [whole] * len(call.results)
    return OnParts(call.op, inputs, fills, tuple(outputs), gathers=gathers)


def _broadcast_shape(operands: Collection[Operand]) -> tuple[int, ...]:
    columns = itertools.zip_longest(*(reversed(x.shape) for x in operands), fillvalue=1)
    return tuple(reversed([max(column) if all(column) else 0 for column in columns]))


class _Problem:
    """Chooses a way for each mesh dimension in turn: to split a label, to stay partial, or none.

    A label's length is counted in units, of which each of its dimensions holds a whole number.
    """

    def __init__(
        self,
        call: OpCall,
        labels: Labels,
        operands: Sequence[Operand],
        shapes: Sequence[tuple[int, ...] | None],
    ) -> None:
        self.call, self.labels, self.operands = call, labels, operands
        given = [labels.results[min(at, len(labels.results) - 1)] for at in range(len(shapes))]
        results = [None if s is None else dims for s, dims in zip(shapes, given, strict=True)]
        dims = {**labels.inputs, **dict(zip(call.outs, results, strict=False))}
        tensors = [(x.shape, dims.get(x) or ()) for x in operands]
        tensors += [(s or (), d or ()) for s, d in zip(shapes, results, strict=True)]
        factors = _factorized(tensors, operands)
        self.factors = dict(zip(operands, factors, strict=False))
        self.results = [
            None if d is None else f for d, f in zip(results, factors[len(operands) :], strict=True)
        ]
        self.units: dict[Hashable, int] = {}
        for label, size in (f for tensor in factors for dim in tensor for f in dim):
            self.units[label] = size and self.units.get(label, size)
            self.units[label] = self.units[label] and math.gcd(self.units[label], size)
        self.units[None] = 0
        self.held = {x: self._held(x) for x in operands}
        self.gathers = False
        self.ways: list[_Way] = []
        for at in range(len(call.sizes)):
            self._choose(at)

    def _held(self, operand: Operand) -> list[_Cut | Relation]:
        """Its spread in terms of labels. What stays a `Split` is of no use to the op."""
        held: list[_Cut | Relation] = list(operand.spread)
        left: dict[tuple[int, int], int] = {}
        for at, relation in enumerate(operand.spread):
            if isinstance(relation, Split):
                factors, where = self.factors[operand][relation.dim], relation.factor
                size = (relation.factors or [operand.shape[relation.dim]])[where]
                before = left.get((relation.dim, where), size)
                after = relation.length or -(-before // self.call.sizes[at])
                left[relation.dim, where] = after
                if relation.factors in ((), tuple(factor.size for factor in factors)):
                    units = self.units[label := factors[where].label]
                    if units and not (before * units % size or after * units % size):
                        held[at] = _Cut(label, before * units // size, after * units // size)
        return held

    def _choose(self, at: int) -> None:
        ways: list[_Way] = [way for x in self.operands if self._allows(way := self.held[x][at], at)]  # type: ignore[misc]
        way = min(dict.fromkeys([*ways, EQUAL]), key=lambda w: self._cost(w, at)) if ways else EQUAL
        self.gathers |= self.call.sizes[at] > 1 and self._cost(way, at)[1]
        self.ways.append(way)

    def _allows(self, way: _Cut | Relation, at: int) -> bool:
        labels = self.labels
        if isinstance(way, Partial):
            passes = bool(labels.linear) and (labels.rearranges or way.reduction == "sum")
            return passes and all(self.held[x][at] == way for x in labels.linear)
        if not isinstance(way, _Cut):
            return False
        if self._reduces(way.label) and self.call.result.dtype not in _REDUCIBLE:
            return False
        earlier = [cut for cut in self.ways if isinstance(cut, _Cut) and cut.label == way.label]
        if isinstance(way.label, tuple) and way.label[0] in labels.once:
            return False
        label = way.label[0] if isinstance(way.label, tuple) else way.label
        pads = labels.pads and label not in labels.even
        return (
            way.before == (earlier[-1].after if earlier else self.units[way.label])
            and not (earlier and way.label in labels.once)
            and (pads or way.after * self.call.sizes[at] == way.before)
        )

    def _cost(self, way: _Way, at: int) -> tuple[bool, bool, float]:
        """Whether it moves what should stay, whether it moves any split, and the bytes sent."""
        pinned = gathers = False
        sent = 0.0
        for operand in self.operands:
            held, wanted = self.held[operand][at], self._wanted(operand, way)
            if held == wanted or operand in self.labels.unread or not operand.meta.numel:
                continue
            written, size = operand in self.call.written, operand.meta.nbytes
            pinned |= operand in self.labels.pinned
            if isinstance(held, _Cut | Split):
                pinned |= operand.parameter or written
                gathers = True
                sent += size / 2 if isinstance(wanted, _Cut) else size
            elif written and isinstance(wanted, _Cut):  # it would have to be gathered afterwards
                gathers = True
                sent += 4 * size
            elif isinstance(held, Partial):
                sent += size if isinstance(wanted, _Cut) else 2 * size
        if isinstance(way, _Cut):
            for result, meta in zip(self.results, self.call.results, strict=False):
                if result is not None and meta is not None and not _has(result, way.label):
                    sent += 2 * meta.nbytes
        return pinned, gathers, sent

    def _wanted(self, operand: Operand, way: _Way) -> _Way:
        if operand in self.call.outs:
            return self._made(self.results[self.call.outs.index(operand)], way)
        if isinstance(way, _Cut):
            if _has(self.factors[operand], way.label):
                return way
            adds = operand in self.labels.addends and self._reduces(way.label)
            return Partial() if adds else EQUAL
        return way if operand in self.labels.linear else EQUAL

    def _made(self, result: _Factors | None, way: _Way) -> _Way:
        if result is None:
            return EQUAL
        reduced = isinstance(way, _Cut) and not _has(result, way.label)
        return Partial(self.labels.reduction) if reduced else way

    def _reduces(self, label: Hashable) -> bool:
        return any(result is not None and not _has(result, label) for result in self.results)

    def spreads(self) -> tuple[tuple[Spread, ...], tuple[float | None, ...], tuple[Spread, ...]]:
        inputs = tuple(
            x.spread
            if x in self.labels.unread
            else self._spread(self.factors[x], [self._wanted(x, way) for way in self.ways])
            for x in self.operands
        )
        outputs = tuple(
            self._spread(result or [], [self._made(result, way) for way in self.ways])
            for result in self.results
        )
        return inputs, tuple(map(self._fill, self.operands)), outputs

    def _fill(self, operand: Operand) -> float | None:
        padded = [
            way.label
            for way, ranks in zip(self.ways, self.call.sizes, strict=True)
            if isinstance(way, _Cut) and way.after * ranks != way.before
            if _has(self.factors[operand], way.label)
        ]
        if not padded or operand in self.labels.unread or operand in self.call.outs:
            return None
        neutral = self.labels.neutral if any(map(self._reduces, padded)) else None
        return self.labels.fills.get(operand, neutral)

    def _spread(self, tensor: _Factors, ways: Sequence[_Way]) -> Spread:
        split = {way.label for way in ways if isinstance(way, _Cut)}
        places = {
            factor.label: (dim, factors, at)
            for dim, factors in enumerate(_merged(dim, split) for dim in tensor if split)
            for at, factor in enumerate(factors)
        }
        spread: list[Relation] = []
        for way, ranks in zip(ways, self.call.sizes, strict=True):
            if not isinstance(way, _Cut):
                spread.append(way)
                continue
            dim, factors, at = places[way.label]
            unit = factors[at].size // self.units[way.label]
            length = (
                None if way.after * unit == -(-way.before * unit // ranks) else way.after * unit
            )
            sizes = tuple(factor.size for factor in factors) if len(factors) > 1 else ()
            spread.append(Split(dim, length, sizes, at))
        return tuple(spread)


def _has(tensor: _Factors, label: Hashable) -> bool:
    return any(factor.label == label for dim in tensor for factor in dim)


def _merged(factors: list[Factor], split: Collection[Hashable]) -> list[Factor]:
    """As few factors as tell the same, so that one layout has one description."""
    merged: list[Factor] = []
    for label, size in factors:
        if merged and label not in split:
            merged[-1] = Factor(merged[-1].label, merged[-1].size * size)
        elif label in split or size != 1:
            merged.append(Factor(label, size))
    return merged


def _factorized(
    tensors: Sequence[tuple[Sequence[int], Dims]], operands: Sequence[Operand]
) -> list[_Factors]:
    """Where an operand's split has factors, its label becomes one label for each, everywhere."""
    labelled = [list(itertools.zip_longest(dims[: len(shape)], shape)) for shape, dims in tensors]
    folds: dict[Hashable, tuple[int, ...]] = {}
    for operand, dims in zip(operands, labelled, strict=False):
        for relation in operand.spread:
            if isinstance(relation, Split) and relation.factors:
                label, size = dims[relation.dim]
                alike = all(n == size for each in labelled for other, n in each if other == label)
                if label is not None and not isinstance(label, list) and alike:
                    folds.setdefault(label, relation.factors)

    def factors(label: Hashable | list[Factor], size: int) -> list[Factor]:
        if isinstance(label, list):
            return label
        if label in folds:
            return [Factor((label, at), n) for at, n in enumerate(folds[label])]
        return [Factor(label, size)]

    return [[factors(*dim) for dim in dims] for dims in labelled]
