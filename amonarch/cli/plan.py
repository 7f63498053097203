"""`amonarch plan`: ranks the ways to train a transformers model on GPUs that you need not have."""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
import sys

from tqdm import tqdm

from amonarch.planner.advice import Advice
from amonarch.planner.blueprints import Blueprint
from amonarch.planner.jobs import Choices, Request, Unplannable
from amonarch.simulator.api import Hardware
from amonarch.simulator.model.spec import PRESETS

_EPILOG = (
    "The JSON is the best plan, with its choices, batch, tokens_per_second, step_ms, mfu, "
    "exposed_ms, peak_gb, memory_gb and fits, and with all simulated plans under plans. If nothing "
    "fits, it also has fewest_gpus, and the exit status is still 0. Bad input gives status 2."
)


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "rank the ways to shard a transformers model, by simulating a training step"
    parser = commands.add_parser(
        "plan", help=summary, description=f"R{summary[1:]}.", epilog=_EPILOG
    )
    count = functools.partial(parser.add_argument, type=_positive)
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    count("--gpus", metavar="N", required=True, help="how many GPUs train it")
    count("--seq", metavar="S", required=True, help="tokens in a sequence")
    parser.add_argument("--hardware", default="h100", help="a100 or h100 (the default)")
    count("--batch", metavar="B", help="sequences in a step, on all GPUs together")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    fixed = parser.add_argument_group(
        "choices, which the search makes unless you give them",
        "What --fsdp times --tp leaves of --gpus is plain data parallelism.",
    )
    count = functools.partial(fixed.add_argument, type=_positive)
    count("--fsdp", metavar="N", help="GPUs that split the weights between them; 1 for none")
    count("--tp", metavar="N", help="GPUs that share each layer's work; 1 for none")
    count("--micro-batch", metavar="M", help="sequences on a GPU at a time")
    count("--accumulation", metavar="A", help="micro-batches in a step")
    switch = functools.partial(fixed.add_argument, action=argparse.BooleanOptionalAction)
    switch("--recompute", help="compute each layer's activations again in backward")
    switch("--keep-gathered", help="keep the gathered weights from forward until backward")
    parser.set_defaults(run=_run)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _run(options: argparse.Namespace) -> int:
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # imports and simulations make many objects, and little garbage
    try:
        advice = _advise(options)
    except Unplannable as error:
        print(f"amonarch plan: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("amonarch plan: interrupted", file=sys.stderr)
        return 130
    finally:
        gc.set_threshold(*thresholds)
    print(advice.text())
    if options.json:
        print(f"\n{advice.json()}")
    return 0


def _advise(options: argparse.Namespace) -> Advice:
    try:
        hardware = Hardware.preset(options.hardware)
    except ValueError:
        raise Unplannable(
            f"unknown hardware {options.hardware!r}; give --hardware {' or '.join(PRESETS)}. For "
            "other GPUs, run your training step on amonarch.Simulator(hardware=Hardware(...))"
        ) from None
    request = Request(*(getattr(options, name) for name in Request._fields))
    request.check()
    blueprint = Blueprint(options.model)
    layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {desc}"
    with tqdm(total=1.0, bar_format=layout, leave=False, disable=None) as bar:
        numbers = itertools.count(1)

        def starting(choices: Choices, done: float) -> None:
            bar.n = done
            bar.set_description_str(f"plan {next(numbers)}: {choices.flags}")

        return Advice(blueprint, request, hardware, starting)
