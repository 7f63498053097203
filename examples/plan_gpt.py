"""Simulates one training step of a Megatron-style GPT, to choose its parallelism.

    python examples/plan_gpt.py --hardware a100 --layers 40 --hidden 6144 --heads 48 --seq 2048 \\
        --batch 1024 --micro-batch 4 --tp 8 --dp 32 --pp 1

With `--gpus 256` in place of the three degrees, it ranks the plans that fit. With `--train STEPS`,
the same program trains on local workers. The last line of the output is JSON.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from sharded_gpt import Model
from sharded_training import Trainer, lay_out, parts_of_stage

import amonarch

# Half-precision weight and gradient; float32 weight and two moments.
BYTES_FOR_A_WEIGHT = 2 + 2 + 4 + 8


class Plan(NamedTuple):
    """In the mesh's order: neighbours along `tp` talk most, so they share a host."""

    pp: int
    dp: int
    tp: int


class Job(NamedTuple):
    model: Model
    batch: int
    micro_batch: int

    def tokens(self) -> torch.Tensor:
        return torch.randint(self.model.vocabulary, (self.batch, self.model.seq + 1))

    def objection_to(self, plan: Plan) -> str | None:
        model, rows = self.model, plan.dp * self.micro_batch
        if model.heads % plan.tp:
            return f"{model.heads} heads do not divide over --tp {plan.tp}; pick a divisor"
        if model.layers % plan.pp:
            return f"{model.layers} layers do not divide over --pp {plan.pp}; pick a divisor"
        if self.batch % rows:
            return (
                f"--batch {self.batch} does not divide into micro-batches of {self.micro_batch} "
                f"over --dp {plan.dp}; make it a multiple of {rows}"
            )
        return None


class Step(NamedTuple):
    """What was issued to set the job up, and that with one step after it."""

    before: amonarch.Workload
    after: amonarch.Workload

    def seconds(self, hardware: amonarch.Hardware) -> float:
        return self.after.report(hardware).time - self.before.report(hardware).time


def record_step(job: Job, plan: Plan) -> Step:
    simulator = amonarch.Simulator(plan._asdict())
    with simulator.mesh as mesh:
        trainer = Trainer(job.model, mesh, job.micro_batch)
        amonarch.ready([stage.master for stage in trainer.stages]).result()
        before = simulator.workload()
        trainer.step(job.tokens())
        return Step(before, simulator.workload())


def simulate(job: Job, plan: Plan, hardware: amonarch.Hardware) -> tuple[Any, dict[str, Any]]:
    """The simulator's report, and its main figures."""
    step = record_step(job, plan)
    report = step.after.report(hardware)
    return report, {
        "step_ms": round(1e3 * (report.time - step.before.report(hardware).time), 3),
        "peak_gb": round(report.peak_memory / 1e9, 3),
        "fits": report.fits,
        **plan._asdict(),
    }


def plans_for(job: Job, gpus: int) -> Iterator[Plan]:
    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    for pp in divisors:
        for tp in (n for n in divisors if gpus // pp % n == 0):
            if job.objection_to(plan := Plan(pp, gpus // (pp * tp), tp)) is None:
                yield plan


def rank_plans(job: Job, gpus: int, hardware: amonarch.Hardware) -> list[dict[str, Any]]:
    """The fastest first. `tp` stays inside a host."""
    plans = [p for p in plans_for(job, gpus) if p.tp <= (hardware.devices_per_host or gpus)]
    if not plans:
        raise SystemExit(
            f"no plan divides the heads, the layers and the batch over {gpus} GPUs; "
            "change --gpus, --batch or --micro-batch"
        )
    fitting = []
    for plan in plans:
        _, weights = lay_out(job.model, parts_of_stage(job.model, 0, plan.pp), plan.tp)
        if weights * BYTES_FOR_A_WEIGHT <= hardware.memory:  # or there is no need to simulate
            _, figures = simulate(job, plan, hardware)
            fitting += [figures] * figures["fits"]
    print(f"{len(fitting)} of {len(plans)} plans fit in {hardware.memory / 1e9:.1f} GB")
    if not fitting:
        raise SystemExit("no plan fits; use more --gpus, or a smaller --micro-batch")
    return sorted(fitting, key=lambda figures: figures["step_ms"])


def train(job: Job, plan: Plan, steps: int) -> list[float]:
    """Learns one batch of random tokens by heart."""
    with amonarch.local_mesh(plan._asdict()) as mesh:
        trainer, batch = Trainer(job.model, mesh, job.micro_batch), job.tokens()
        losses = amonarch.inspect([trainer.step(batch) for _ in range(steps)])
    return [loss.item() for loss in losses]


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, Job, Plan]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hardware", default="h100", help="a preset: a100 or h100")
    for name in ("layers", "hidden", "heads", "seq", "batch"):
        parser.add_argument(f"--{name}", type=positive, required=True)
    parser.add_argument("--micro-batch", type=positive, default=1)
    parser.add_argument("--vocabulary", type=positive, default=Model.vocabulary)
    for name, kind in {"tp": "tensor", "dp": "data", "pp": "pipeline"}.items():
        parser.add_argument(f"--{name}", type=positive, help=f"{kind} parallelism (1)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--gpus", type=positive, help="rank the plans for so many GPUs")
    mode.add_argument("--train", type=positive, metavar="STEPS", help="run on local workers")
    options = parser.parse_args(arguments)

    degrees = [getattr(options, name) for name in Plan._fields]
    if options.gpus and any(degrees):
        parser.error("--gpus chooses --tp, --dp and --pp itself; give either it or them")
    if options.hidden % options.heads:
        parser.error(f"--hidden {options.hidden} does not divide into {options.heads} heads")
    model = Model(options.layers, options.hidden, options.heads, options.seq, options.vocabulary)
    job, plan = Job(model, options.batch, options.micro_batch), Plan(*(n or 1 for n in degrees))
    if objection := job.objection_to(plan):
        parser.error(objection)
    try:
        options.hardware = amonarch.Hardware.preset(options.hardware)
    except ValueError as error:
        parser.error(str(error))
    return options, job, plan


def main(arguments: Sequence[str] | None = None) -> None:
    options, job, plan = parse(arguments)
    if options.train:
        print(json.dumps({"losses": train(job, plan, options.train)}))
    elif options.gpus:
        ranked = rank_plans(job, options.gpus, options.hardware)
        print("  tp    dp    pp     step_ms   peak_gb")
        for figures in ranked:
            print("{tp:4}{dp:6}{pp:6}{step_ms:12.1f}{peak_gb:10.1f}".format(**figures))
        print(json.dumps(ranked[0] | {"plans": ranked}))
    else:
        report, figures = simulate(job, plan, options.hardware)
        print(f"Setting up, and one step, on {math.prod(plan)} GPUs:\n{report}")
        print(json.dumps(figures))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # recordings are many small objects, and none is garbage
    main()
    gc.freeze()  # or Python would take seconds to free them one by one as it exits
