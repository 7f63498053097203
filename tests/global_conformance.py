"""Runs torch's own op samples on global tensors, on real workers, and compares with local torch.

A case is one sample in one variant, with one layout of its tensors on one mesh. A sample's layouts
have each of its tensors in turn split along each dimension, and partial; and then all of them at
once. Padding is NaN, or the largest integer. A sample that local torch rejects is not counted.

By default each op has one seeded sample, and meshes of 2, 3, and 2 by 2 ranks take turns. The run
lists the ops that always gathered, and fails if under 99.5% of the cases agree.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import random
import re
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

sys.path.append(str(Path(__file__).with_name("helpers")))
import conformance
import torch
from conformance import Case, compare, is_random, map_tensors, name_of, op_db, tensors_in
from global_samples import EXTRAS, FIXED_STRIDES
from strategies_in_process import Ranks

import amonarch
from amonarch.handles.spread import Copies, Partial, Split
from amonarch.movement.parts import whole_of

VARIANTS = ("forward", "backward", "inplace", "out")
REQUIRED = 0.995
EQUAL = Copies.EQUAL
GATHERS = {"all_gather", "all_to_all", "send"}
#: So many cases are on their way while the oldest is judged.
IN_FLIGHT = 16


class Outcome(NamedTuple):
    verdict: str
    op: str
    dtype: str
    variant: str
    sample: int
    mesh: str
    layout: str
    detail: str
    split: bool = False
    padded: bool = False
    gathered: bool = False


def meshes_in(square):
    line = square.flatten("all")
    return {"2": line.slice(all=slice(2)), "3": line.slice(all=slice(1, 4)), "2x2": square}


def relations_of(tensor):
    summable = tensor.dtype in (torch.float32, torch.float64, torch.int64, torch.complex64)
    summable |= tensor.dtype is torch.bfloat16
    return [*map(Split, range(tensor.dim())), *[Partial()] * summable]


def layouts_of(tensors, rng):
    """For one mesh dimension: lists with a relation for each tensor."""
    options = [relations_of(tensor) for tensor in tensors]
    layouts = [
        [relation if other == at else EQUAL for other in range(len(tensors))]
        for at, relations in enumerate(options)
        for relation in relations
    ]
    if len(tensors) > 1:
        layouts += [
            [Split(0) if tensor.dim() else EQUAL for tensor in tensors],
            [Partial() if Partial() in relations else EQUAL for relations in options],
            [rng.choice(relations or [EQUAL]) for relations in options],
        ]
    return [layout for layout in dict.fromkeys(map(tuple, layouts)) if set(layout) - {EQUAL}]


def placed(tensor, mesh, spread, backwards):
    """A global tensor whose parts were cut here. With `backwards`, its strides are reversed."""
    if backwards and tensor.dim() > 1:
        last, order = tensor.dim() - 1, list(reversed(range(tensor.dim())))
        spread = tuple(Split(last - r.dim) if isinstance(r, Split) else r for r in spread)
        return (
            placed(tensor.permute(order).contiguous(), mesh, spread, False).permute(order).detach()
        )
    if set(spread) == {EQUAL}:
        return amonarch.distribute(tensor, mesh)
    sizes = list(mesh.sizes.values())
    parts = torch.stack(Ranks(*sizes).cut(tensor, spread)).unflatten(0, sizes)
    own = amonarch.distribute(parts, mesh, {name: at for at, name in enumerate(mesh.names)})
    return whole_of(own[(0,) * len(sizes)].clone(), spread, tensor.shape)


class Trial:
    """One case. It is issued when it is made, and its results are awaited by `outcome`."""

    def __init__(self, case, expected, mesh, spreads, backwards, title):
        self.case, self.expected, self.title = case, expected, title
        self.device = mesh.device.type
        self.split = self.padded = self.gathered = False
        self.error, shown, waiting = None, [], iter(spreads)

        def move(tensor):
            spread = next(waiting, None)
            if spread is None:  # the gradient of a result
                spread = (EQUAL,) * len(mesh.names)
            with amonarch.no_mesh.activate():
                handle = placed(tensor, mesh, spread, backwards)
            ranks = collections.defaultdict(lambda: 1)
            for relation, size in zip(spread, mesh.sizes.values(), strict=True):
                if isinstance(relation, Split):
                    ranks[relation.dim] *= size
            self.split |= bool(ranks)
            self.padded |= any(tensor.shape[dim] % count for dim, count in ranks.items())
            shown.append(f"{list(tensor.shape)}{[*handle.sharding.values()] and handle.sharding}")
            return handle

        try:
            with mesh.traffic() as traffic:
                self.handles = case.run(move, scope=mesh.activate)
            self.gathered = any(each.kind in GATHERS for each in traffic)
            self.fetched = amonarch.fetch(self.handles)
        except amonarch.WorkerLost:
            raise
        except Exception as error:
            self.error = error
        self.layout = " ".join(shown).replace("][]", "]") + " backwards" * backwards

    def _verdict(self):
        try:
            if self.error is not None:
                raise self.error
            results = self.handles, self.fetched.result(), self.expected
            try:
                compare(*results, values=not self.case.arbitrary, device=self.device)
            except AssertionError:
                if not is_random(self.case):
                    raise
                compare(*results, values=False, device=self.device)
                for actual, wanted in zip(*map(tensors_in, results[1:]), strict=True):
                    assert wanted.isnan().any() or not actual.isnan().any(), "padding got out"
                return "agree", "metadata"
        except amonarch.WorkerLost:
            raise
        except amonarch.UsageError as error:
            return "refused", str(getattr(error, "exception", error))
        except Exception as error:
            shown = getattr(error, "exception", error)
            return "wrong", f"{type(error).__name__}: {' '.join(str(shown).split())}"
        return "agree", "metadata" if self.case.arbitrary else ""

    def outcome(self):
        verdict, detail = self._verdict()
        facts = self.split, self.padded, self.gathered
        return Outcome(verdict, *self.title, self.layout, detail, *facts)


def plain(tensor):
    if tensor.layout is not torch.strided:
        raise TypeError("a sparse tensor has no parts")
    copy = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return copy.requires_grad_(tensor.requires_grad)


def with_strides_reversed(tensor):
    return conformance.transposed(tensor.clone())


def trials_of(case, meshes, rng, title, every_mesh):
    """Each layout goes to one of the meshes, in turn, unless it is to go to `every_mesh`."""
    tensors, is_extra = [], isinstance(case.op, Extra)
    backwards = rng.random() < 0.25 and case.op.name not in FIXED_STRIDES

    def move(tensor):
        tensors.append(tensor)
        return with_strides_reversed(tensor) if backwards else tensor.clone()

    try:
        case.arguments = map_tensors(plain, case.arguments)
        expected = case.run(move)
    except Exception:
        if is_extra:  # or it would pass unseen
            raise
        return
    inputs = tensors_in((case.arguments, case.outs if case.variant == "out" else ()))
    layouts = layouts_of(tensors[: len(inputs)], rng)
    turns = itertools.cycle(rng.sample(list(meshes), len(meshes)))
    for layout in layouts:
        for name in meshes if every_mesh else [next(turns)]:
            columns = [layout, *rng.choices(layouts, k=len(meshes[name].names) - 1)]
            rng.shuffle(columns)
            spreads = list(zip(*columns, strict=True))
            yield Trial(case, expected, meshes[name], spreads, backwards, (*title, name))


def chosen(numbered, count, rng):
    """Most samples of many ops are empty or 0-d, which leaves little to split."""

    def order(item):
        sizes = [tensor.numel() for tensor in tensors_in(item[1].arguments)]
        return rng.random() ** (1 if sizes and min(sizes) and max(sizes) > 1 else 8)

    return sorted(numbered, key=order, reverse=True)[: count or None]


def cases_of(op, dtypes, samples, rng, wanted):
    """The first dtype is tried in every variant, and each other in one."""
    if isinstance(op, str):
        function, args = EXTRAS[op]
        runner = SimpleNamespace(output_process_fn_grad=lambda result: result)
        args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
        yield "float32", 0, Case(Extra(op, function), runner, "backward", (tuple(args), {}))
        return
    for dtype in dtypes:
        cases = list(conformance.cases_of(op, getattr(torch, dtype), wanted, 0, "cpu"))
        variants = list(dict.fromkeys(case.variant for _, case in cases))
        for variant in (
            variants if dtype == dtypes[0] or not samples else rng.sample(variants, bool(variants))
        ):
            alike = [item for item in cases if item[1].variant == variant]
            yield from ((dtype, *item) for item in chosen(alike, samples, rng))


class Extra(NamedTuple):
    name: str
    function: object
    has_nondeterministic_output = False

    def __call__(self, *args):
        return self.function(*args)


OPS = {**{name_of(op): op for op in op_db}, **{name: name for name in EXTRAS}}


def check(
    name, square, dtypes=("float32",), samples=1, seed=0, every_mesh=False, variants=VARIANTS
):
    """The outcome of each of the op's cases, on parts of a 2 by 2 mesh."""
    rng, meshes, flying = random.Random(f"{seed} {name}"), meshes_in(square), collections.deque()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype, number, case in cases_of(OPS[name], dtypes, samples, rng, variants):
            for trial in trials_of(
                case, meshes, rng, (name, dtype, case.variant, number), every_mesh
            ):
                flying.append(trial)
                if len(flying) > IN_FLIGHT:
                    yield flying.popleft().outcome()
        yield from (trial.outcome() for trial in flying)


def run(names, options):
    remaining = collections.deque(names)
    how = options.dtype, options.samples, options.seed
    while remaining:
        # Failures on the workers were counted already, when their results were fetched.
        with (
            contextlib.suppress(amonarch.RemoteException, amonarch.WorkerLost),
            amonarch.local_mesh(dp=2, tp=2, device="cpu", threads=1) as mesh,
        ):
            while remaining:
                name = remaining.popleft()
                if options.verbose:
                    print(name, file=sys.stderr, flush=True)
                faulthandler.dump_traceback_later(conformance.HANG_SECONDS, exit=True)
                try:
                    every_mesh = options.every_mesh or name in EXTRAS
                    yield from check(name, mesh, *how, every_mesh, options.variant)
                except amonarch.WorkerLost as error:
                    yield Outcome("wrong", name, "any", "any", -1, "any", "", f"crash: {error}")
                    break
    faulthandler.cancel_dump_traceback_later()


def summarize(outcomes):
    groups = {
        **{name: [o for o in outcomes if o.variant == name] for name in VARIANTS},
        **{f"mesh {name}": [o for o in outcomes if o.mesh == name] for name in ("2", "3", "2x2")},
        "with padding": [o for o in outcomes if o.padded],
        "beyond OpInfo": [o for o in outcomes if o.op in EXTRAS],
        "all": outcomes,
    }
    print(f"\n{'':16}{'agree':>8}{'refused':>8}{'wrong':>8}")
    for name, group in groups.items():
        counts = collections.Counter(outcome.verdict for outcome in group)
        print(f"{name:16}{counts['agree']:8}{counts['refused']:8}{counts['wrong']:8}")
    for verdict in ("refused", "wrong"):
        by_op = collections.Counter(o.op for o in outcomes if o.verdict == verdict)
        print(f"{verdict}:", ", ".join(f"{op} ({n})" for op, n in by_op.items()) or "none")
    share = counts["agree"] / max(len(outcomes), 1)
    by_metadata = sum(outcome.detail == "metadata" for outcome in outcomes)
    cases = f"{len(outcomes)} cases of {len({outcome.op for outcome in outcomes})} ops"
    print(f"{share:.2%} of {cases} agree, {by_metadata} of them by metadata alone")
    split = [o for o in outcomes if o.split and o.verdict == "agree"]
    whole = 1 - sum(o.gathered for o in split) / max(len(split), 1)
    print(f"{whole:.1%} of the {len(split)} that have a split input ran with no gather")
    always = {o.op for o in split} - {o.op for o in split if not o.gathered}
    print("always gathered:", ", ".join(sorted(always)) or "none")
    return share >= REQUIRED and not counts["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="regular expressions for whole op names")
    dtypes = conformance.DTYPES
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=["float32", "int64"])
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument(
        "--samples", type=int, default=1, help="this many for each op and variant; 0 is all"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and the meshes")
    parser.add_argument("--every-mesh", action="store_true", help="each layout on all three")
    parser.add_argument("--shard", default="0/1", help="I/N runs every Nth op, from the Ith")
    parser.add_argument("--verbose", action="store_true", help="name each op as it starts")
    options = parser.parse_args()
    first, step = map(int, options.shard.split("/"))
    names = [name for name in OPS if re.fullmatch("|".join(options.ops) or ".*", name)]

    faulthandler.enable()
    torch.set_num_threads(1)
    torch.manual_seed = torch.default_generator.manual_seed  # as in `conformance.main`
    started, outcomes, shown = time.monotonic(), [], set()
    for outcome in run(names[first::step], options):
        outcomes.append(outcome)
        kind = (outcome.op, re.sub(r"[\d.]+", "", outcome.detail)[:40])
        if outcome.verdict != "agree" and kind not in shown:
            shown.add(kind)
            print(*outcome[:7], f"{outcome.detail:.300}", flush=True)
    passed = summarize(outcomes)
    print(f"torch {torch.__version__}, {time.monotonic() - started:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
