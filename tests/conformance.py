"""Runs torch's own op samples through a real worker, and compares with local torch.

A case is one sample in one dtype and one variant. It runs three times, since the controller and
the worker each take another path for an op's first, second and later calls. A case that local
torch itself rejects is not counted. On the null CUDA runtime kernels compute nothing, so values are
not compared, and a case is wrong if a detector fires.

Results, gradients and the arguments after the call must match in shape, dtype, `requires_grad` and
value, but not in strides. Integers are exact, and the tolerance is 1e-4, or 2e-2 for bfloat16 and
2e-3 for float16. Random or uninitialised results are compared without their values. The run fails
if under 99% of the cases agree.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import re
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import amonarch

sys.path.append(str(Path(__file__).with_name("helpers")))
import rig

DTYPES = ("float32", "bfloat16", "int64", "complex64")
VARIANTS = ("forward", "backward", "inplace", "out", "transposed", "channels_last", "inference")
REPEATS = 3
REQUIRED = 0.99
HANG_SECONDS = 300
# For a tensor subclass this first checks, with a kernel, that its input is finite.
NEED_VALUES = {"linalg.eigvals"}
# These bypass dispatch, and launch a kernel in this process on memory that a handle does not have.
NOT_OPS = "jiterator_"

# Composite ops choose other formulas for a tensor subclass, which round differently.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 2e-3}


class Outcome(NamedTuple):
    verdict: str
    op: str
    dtype: str
    variant: str
    sample: int
    detail: str = ""


def leaves_of(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves_of(item)]
    return [tree]


def tensors_in(tree):
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, value):
    """Unlike a pytree map, leaves `torch.Size` and the like as they are."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def copy_with(move, tensor):
    """A copy with the same strides and offset, in memory that went through `move`."""
    data = tensor.detach()
    if data.layout is not torch.strided:
        copy = move(data)
    elif data.is_conj():
        copy = copy_with(move, data.conj()).conj().detach()
    elif data.is_contiguous() and data.untyped_storage().nbytes() == data.nbytes:
        copy = move(data)
    else:
        memory = move(data.new_empty(0).set_(data.untyped_storage()))
        copy = memory.as_strided(data.shape, data.stride(), data.storage_offset()).detach()
    return copy.requires_grad_() if tensor.requires_grad else copy


def transposed(tensor):
    if tensor.layout is not torch.strided or tensor.dim() < 2:
        return tensor
    backwards = list(reversed(range(tensor.dim())))
    moved = tensor.detach().permute(backwards).contiguous().permute(backwards)
    return moved.requires_grad_(tensor.requires_grad)


def channels_last(tensor):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    if tensor.layout is not torch.strided or layout is None:
        return tensor
    return tensor.detach().contiguous(memory_format=layout).requires_grad_(tensor.requires_grad)


RELAYOUTS = {"transposed": transposed, "channels_last": channels_last}


def weights_for(output):
    """Distinct values, since a constant gradient would hide a fault of layout."""
    with amonarch.no_mesh.activate():
        angles = torch.arange(1, output.numel() + 1, dtype=torch.float32).view(output.shape)
        values = torch.complex(angles.sin(), angles.cos()) if output.is_complex() else angles.sin()
        return values.to(output.device, output.dtype)


class Case:
    """`run(move)` gives the results, then the arguments as the op left them."""

    def __init__(self, op, sample, variant, arguments):
        self.op = op
        self.sample = sample
        self.variant = variant
        self.arguments = arguments
        self.arbitrary = getattr(op, "has_nondeterministic_output", "empty" in op.name)  # 2.11
        self.arbitrary |= rig.ACTIVE

    def run(self, move, repeat=0, scope=contextlib.nullcontext):
        with torch.inference_mode() if self.variant == "inference" else contextlib.nullcontext():
            args, kwargs = map_tensors(functools.partial(copy_with, move), self.arguments)
            if self.variant == "out":
                kwargs["out"] = map_tensors(lambda t: move(self.blank(t, repeat)), self.outs)
            function = self.op.inplace_variant if self.variant == "inplace" else self.op
            with scope():
                result = function(*args, **kwargs)
                gradients = self.gradients(result, tensors_in((args, kwargs)), move)
        if self.variant == "inplace":
            assert result is args[0], "an in-place op must return its input"
        return leaves_of([result, gradients, tensors_in((args, kwargs))])

    @functools.cached_property
    def outs(self):
        args, kwargs = map_tensors(functools.partial(copy_with, torch.clone), self.arguments)
        result = self.op(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    @staticmethod
    def blank(like, repeat):
        """The second call has to resize its `out=`."""
        return like.new_zeros(0 if repeat == 1 else like.shape)

    def gradients(self, result, inputs, move):
        inputs = [tensor for tensor in inputs if tensor.requires_grad]
        if not inputs:
            return []
        processed = self.sample.output_process_fn_grad(result)
        outputs = [tensor for tensor in tensors_in(processed) if tensor.requires_grad]
        if not outputs:
            return []
        weights = [move(weights_for(output)) for output in outputs]
        return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


class Draws(TorchDispatchMode):
    """Notices whether any op takes numbers from the generator."""

    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = self.states()
        result = op(*args, **(kwargs or {}))
        self.drew |= not all(map(torch.equal, before, self.states()))
        return result

    @staticmethod
    def states():
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [torch.get_rng_state(), *gpus]


def is_random(case):
    with Draws() as mode:
        case.run(torch.clone)
    return mode.drew


def identical(a, b):
    return a.layout is torch.strided and a.dtype != torch.complex32 and torch.equal(a, b)


def compare(handles, fetched, expected, values, device=None):
    """`device` is the type that the handles are on, if it is not that of what is expected."""
    leaves = map(leaves_of, (handles, fetched, expected))
    for position, (handle, actual, wanted) in enumerate(zip(*leaves, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert not values or actual == wanted or (actual != actual and wanted != wanted), (
                f"leaf {position} is {actual!r}, not {wanted!r}"
            )
            continue
        for tensor in (handle, actual):
            assert (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype), (
                f"leaf {position} is {tensor.dtype} {tensor.shape}, "
                f"not {wanted.dtype} {wanted.shape}"
            )
        assert handle.requires_grad == wanted.requires_grad, f"requires_grad of leaf {position}"
        is_placed = handle.device.type == (device or wanted.device.type)
        assert is_placed, f"leaf {position} is on {handle.device}"
        actual, wanted = actual.cpu(), wanted.cpu()
        if values and not identical(actual, wanted):
            inexact = wanted.is_floating_point() or wanted.is_complex()
            tolerance = TOLERANCE.get(wanted.dtype, 1e-4) if inexact else 0
            torch.testing.assert_close(
                actual, wanted.detach(), rtol=tolerance, atol=tolerance, equal_nan=True
            )


def judge(case, mesh):
    """The verdict and its reason, or `None` if local torch rejects the case."""
    try:
        expected = [case.run(torch.clone)] * REPEATS
    except Exception:
        return None
    repeats = list(range(REPEATS))
    if case.variant == "out":
        try:
            expected[1] = case.run(torch.clone, 1)
        except Exception:
            repeats[1] = 0
    if rig.ACTIVE and rig.detectors.take():  # torch alone does it, so it says nothing about us
        return None

    def upload(tensor):
        return amonarch.distribute(tensor, mesh).to(tensor.device.type)

    # An op must follow its tensors whether or not their mesh is active.
    inactive = contextlib.nullcontext if tensors_in(case.arguments) else mesh.activate
    try:
        runs = [case.run(upload, repeats[0], mesh.activate)]
        try:
            runs.append(case.run(upload, repeats[1], inactive))
        except amonarch.LocalTensor:  # the op is Python code that calls a factory
            runs.append(case.run(upload, repeats[1], mesh.activate))
        runs.append(case.run(upload, repeats[2], mesh.activate))
        fetched = amonarch.inspect(runs)
        assert not (faults := rig.ACTIVE and rig.detectors.take()), faults
        try:
            compare(runs, fetched, expected, values=not case.arbitrary)
        except AssertionError:
            if not is_random(case):
                raise
            compare(runs, fetched, expected, values=False)
            return "agree", "metadata"
    except amonarch.WorkerLost:
        raise
    except amonarch.UsageError as error:
        return "refused", str(getattr(error, "exception", error))
    except Exception as error:
        shown = getattr(error, "exception", error)
        return "wrong", f"{type(error).__name__}: {' '.join(str(shown).split())}"
    return "agree", "metadata" if case.arbitrary else ""


def spread(samples, limit):
    """At most `limit` of them, evenly spaced, with their numbers."""
    count = len(samples)
    if not limit or count <= limit:
        return list(enumerate(samples))
    return [(at, samples[at]) for at in ((2 * i + 1) * count // (2 * limit) for i in range(limit))]


def samples_of(op, device, dtype, requires_grad):
    if not rig.ACTIVE:
        return list(op.sample_inputs(device, dtype, requires_grad=requires_grad))
    # Where random numbers are all zero, some generators of samples fail part of the way.
    made = []
    with contextlib.suppress(Exception):
        made.extend(op.sample_inputs(device, dtype, requires_grad=requires_grad))
    return made


def cases_of(op, dtype, variants, limit, device):
    if dtype not in op.supported_dtypes(device) or (rig.ACTIVE and op.name in NEED_VALUES):
        return
    if op.name.startswith(NOT_OPS):
        return
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    differentiable &= dtype.is_floating_point or dtype.is_complex
    applies = {"backward": differentiable, "inplace": op.inplace_variant, "out": op.supports_out}

    @functools.cache
    def samples(requires_grad):
        torch.manual_seed(0)
        return samples_of(op, device, dtype, requires_grad)

    for variant in variants:
        if not applies.get(variant, True):
            continue
        found = []
        with_grad = differentiable and (variant == "backward" or variant in RELAYOUTS)
        for number, sample in enumerate(samples(with_grad)):
            arguments = ((sample.input, *sample.args), dict(sample.kwargs))
            if variant in RELAYOUTS:
                before, arguments = arguments, map_tensors(RELAYOUTS[variant], arguments)
                if all(a is b for a, b in zip(*map(tensors_in, (before, arguments)), strict=True)):
                    continue
            if not (variant == "inplace" and sample.broadcasts_input):
                found.append((number, Case(op, sample, variant, arguments)))
        yield from (numbered for _, numbered in spread(found, limit))


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def check(op, mesh, dtypes=DTYPES, variants=VARIANTS, limit=0):
    """The outcome of each of the op's cases."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in dtypes:
            for number, case in cases_of(
                op, getattr(torch, dtype), variants, limit, mesh.device.type
            ):
                if (verdict := judge(case, mesh)) is not None:
                    yield Outcome(verdict[0], name_of(op), dtype, case.variant, number, verdict[1])


def run(ops, options):
    remaining = collections.deque(ops)
    while remaining:
        # Failures on the worker were counted already, when their results were fetched.
        with (
            contextlib.suppress(amonarch.RemoteException, amonarch.WorkerLost),
            amonarch.local_mesh(gpu=1, device=options.device, threads=1) as mesh,
        ):
            while remaining:
                op = remaining.popleft()
                if options.verbose:
                    print(name_of(op), file=sys.stderr, flush=True)
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                try:
                    yield from check(op, mesh, options.dtype, options.variant, options.samples)
                except amonarch.WorkerLost as error:
                    yield Outcome("wrong", name_of(op), "any", "any", -1, f"crash: {error}")
                    break
    faulthandler.cancel_dump_traceback_later()


def summarize(outcomes, shards):
    print(f"\n{'':16}{'agree':>8}{'refused':>8}{'wrong':>8}")
    for group in (*VARIANTS, *DTYPES, "all"):
        counts = collections.Counter(
            o.verdict for o in outcomes if group in (o.variant, o.dtype, "all")
        )
        print(f"{group:16}{counts['agree']:8}{counts['refused']:8}{counts['wrong']:8}")
    for verdict in ("refused", "wrong"):
        by_op = collections.Counter(o.op for o in outcomes if o.verdict == verdict)
        print(f"{verdict}:", ", ".join(f"{op} ({n})" for op, n in by_op.items()) or "none")
    share = counts["agree"] / max(len(outcomes), 1)
    by_metadata = sum(outcome.detail == "metadata" for outcome in outcomes)
    cases = f"{len(outcomes)} cases of {len({outcome.op for outcome in outcomes})} ops"
    print(f"{share:.2%} of {cases} agree, {by_metadata} of them by metadata alone")
    # One shard may hold all the refusals that the whole run is allowed.
    return 1 - share <= (1 - REQUIRED) * shards and not counts["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="regular expressions for whole op names")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument(
        "--samples", type=int, default=0, help="at most this many for each op, dtype and variant"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--shard", default="0/1", help="I/N runs every Nth op, from the Ith")
    parser.add_argument("--verbose", action="store_true", help="name each op as it starts")
    options = parser.parse_args()
    first, step = map(int, options.shard.split("/"))
    ops = [op for op in op_db if re.fullmatch("|".join(options.ops) or ".*", name_of(op))]

    faulthandler.enable()
    torch.set_num_threads(1)
    # Every sample seeds, and seeding the absent accelerators is a fifth of the run.
    if options.device == "cpu":
        torch.manual_seed = torch.default_generator.manual_seed
    started, outcomes, shown = time.monotonic(), [], set()
    for outcome in run(ops[first::step], options):
        outcomes.append(outcome)
        kind = (outcome.op, re.sub(r"[\d.]+", "", outcome.detail)[:40])
        if outcome.verdict != "agree" and kind not in shown:
            shown.add(kind)
            print(*outcome[:-1], f"{outcome.detail:.300}", flush=True)
    passed = summarize(outcomes, step)
    print(f"torch {torch.__version__}, {time.monotonic() - started:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
