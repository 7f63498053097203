"""`make bench`: amonarch beside its peers, in one run. Exits with 1 if a target is missed.

Each figure is the median of repeats after a warm-up, in new processes, over three rounds by
default. A ratio within about 5% of its target can fall on either side.

- The MLP is 256-512-512-10, with a batch of 128 and SGD. The GPT is that of `make demo`, with 16
  rows on each rank, clipping and fused AdamW. Most of its step is matrix products, so inductor
  gains nothing. DDP runs the same steps under `torchrun`, on gloo.
- The tiny Llama has 8 layers of width 64, and a batch of 2 by 16 tokens.
- The Llama of the `fsdp` and `tp` rows has 6 layers of width 256 and a vocabulary of 2,048. It
  takes steps of AdamW on 8 by 64 tokens, in turns with its peer. FSDP2 shards each layer and the
  root, and DTensor follows the plan that the model ships.
- The watched step trains eight linear layers of width 32, in turns of 0.9 s with and without the
  view. The ratio is the median of the pairs'.
- Recovery is `restart()`, a `load` and a step, on two ranks. `torchrun` is timed to its first step.
- The `WorkerLost` rows are the slowest of six situations on four ranks, and last until the
  survivors have reduced again.
- Memory after many ops is the resident size. Peak tensor memory is that of torch's CPU allocator.
- The simulator's rows run the examples `train_gpt`, `tensor_parallel` and `pipeline` on two CPU
  ranks, and simulate them on hardware that was measured without seeing them. Real memory is the
  peak of five steps, on the rank where the simulator is furthest off. Times are means of four turns
  of 20 steps. The rows on 1,024 ranks simulate one step of an 8-layer GPT.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

from harness import HERE, Target, compare

ONE, EIGHT = "engine:adds_on_one", "engine:adds_on_eight"
CPU_64_AND_1 = "engine:cpu_on_64", "engine:cpu_on_one"
LOCAL, MONARCH = "peers:local", "peers:monarch_engine"
REPLAY, INDUCTOR = "Replay of 100 adds, per op", 'GPT step with `backend="inductor"`'


def _same(
    work: str, ours: str, theirs: str, figure: str, limit: float | None, against: str
) -> Target:
    unit = {"us": "µs", "ms": "ms", "seconds": "s"}[figure.rpartition("_")[2]]
    return Target(work, (ours, figure), (theirs, figure), limit, unit, against)


def _rpc(work: str, figure: str, limit: float, unit: str) -> Target:
    ours, theirs = (("engine:transfers", name) for name in (figure, f"rpc_{figure}"))
    return Target(work, ours, theirs, limit, unit, "torch RPC")


def _ddp(work: str, model: str, ours: str, theirs: str, limit: float | None) -> Target:
    contender = f"replay:{model}"
    return Target(work, (contender, ours), (contender, theirs), limit, "ms", theirs)


def _gloo(work: str, function: str, limit: float) -> Target:
    ours, theirs = ((f"collectives:{function}", name) for name in ("reduce_", "gloo"))
    return Target(f"`reduce_` of {work}", ours, theirs, limit, "µs", "gloo")


def _llama(work: str, function: str, limit: float) -> list[Target]:
    name = f"llama:{function}"
    return [
        Target(f"{work}, on {kind}", (name, figure), (name, "local"), limit, "ms", "local torch")
        for figure, kind in (("handles", "handles"), ("global", "global tensors"))
    ]


def _global_add(figure: str, limit: float, against: str) -> Target:
    ours, theirs = (("global_ops:adds", name) for name in ("global_us", figure))
    return Target("`a = a + x` on global tensors, per op", ours, theirs, limit, "µs", against)


def _memory(process: str) -> Target:
    late, early = (("engine:memory", f"{process}_{when}") for when in ("late", "early"))
    work = f"Memory of the {process} after 2,000,000 ops"
    return Target(work, late, early, 1.1, "MiB", "after 200,000")


def _sharded(
    work: str, function: str, peer: str, unit: str, limits: tuple[float, float]
) -> list[Target]:
    name, ways = f"models:{function}", {"eager": "eager", "compiled": "under `compile`"}
    return [
        Target(f"{work}, {way}", (name, figure), (name, "peer"), limit, unit, peer)
        for (figure, way), limit in zip(ways.items(), limits, strict=True)
    ]


def _noticed(signal: str, bound: str, against: str) -> Target:
    ours, theirs = (("noticing:slowest", name) for name in (signal, bound))
    return Target(f"{signal} to the last `WorkerLost`", ours, theirs, 1, "s", against)


def _scale(batch: str) -> Target:
    many, few = (("simulation:scale", f"{batch}_{ranks}_ms") for ranks in (1024, 8))
    return Target(f"Simulator on 1,024 ranks, batch {batch}", many, few, 2, "ms", "8 ranks")


def _planned(work: str, function: str, bound: str) -> list[Target]:
    name, work = f"simulation:{function}", f"`amonarch plan`, {work}"
    return [
        Target(work, (name, "seconds"), (name, "bound"), 1, "s", bound),
        Target(work, (name, "seconds"), (name, "import_torch"), None, "s", "`import torch`"),
    ]


def _accuracy(example: str, what: str, unit: str, error: float) -> Target:
    ours, real = ((f"simulation:{example}", f"{s}_{unit.lower()}") for s in ("simulated", "real"))
    work = f"Simulator's {what}, {example}=2"
    return Target(work, ours, real, 1 + error, unit, "a real mesh", floor=1 - error)


TARGETS = [
    _same("`a = a + x`, per op", ONE, MONARCH, "add_us", 1 / 50, "Monarch"),
    Target("`a = a + x`, per op", (ONE, "add_us"), (ONE, "local_us"), 3.5, "µs", "local torch"),
    Target(
        "`a = a + x` on global tensors, per op",
        ("engine:global_adds", "add_us"),
        ("engine:global_adds", "local_us"),
        3.5,
        "µs",
        "local torch",
    ),
    *_llama("Tiny Llama's eager step", "steps", 3),
    *_llama("Tiny Llama's `generate` of 32 tokens", "generations", 2.5),
    *_llama("Tiny Llama's forward and backward at a new length", "new_lengths", 5),
    *_llama("Tiny Llama's step under `compile`", "compiled_steps", 0.9),
    *_llama("Tiny Llama's forward and backward by `compile(model)`", "compiled_models", 1.2),
    _same("Controller CPU per op, 8 workers", EIGHT, ONE, "cpu_us", 1.5, "1 worker"),
    _same("Controller CPU per op, 64 workers", *CPU_64_AND_1, "op_us", 2, "1 worker"),
    _same("Controller CPU per fetch, 64 workers", *CPU_64_AND_1, "fetch_us", 2, "1 worker"),
    _rpc("`await fetch_shard` of 4 floats", "trip", 1.2, "µs"),
    _rpc("Fetch of 64 MiB", "fetch", 1, "ms"),
    _rpc("Upload of 64 MiB", "upload", 1, "ms"),
    _same("MLP step, eager", "engine:mlp_steps", LOCAL, "step_ms", 1.3, "local torch"),
    _same(
        "Start of 8 workers", "engine:start", "peers:import_torch", "seconds", 2, "`import torch`"
    ),
    _memory("controller"),
    _memory("worker"),
    Target(
        "`x[i]` over 10,000 rows, per op",
        ("engine:rows", "row_us"),
        ("engine:rows", "add_us"),
        3,
        "µs",
        "`a + x`",
    ),
    Target(
        REPLAY, ("replay:adds", "replay_us"), ("replay:adds", "local_us"), 1.5, "µs", "local torch"
    ),
    _same(REPLAY, "replay:adds", MONARCH, "replay_us", 1 / 15, "Monarch's replay"),
    Target(
        "Controller time to replay 10,000 ops",
        ("replay:call_cost", "10000_us"),
        ("replay:call_cost", "10_us"),
        1.2,
        "µs",
        "10 ops",
    ),
    Target(
        "Guards of a 32-layer transformer's step",
        ("replay:guards", "check_ms"),
        ("replay:guards", "millisecond"),
        1,
        "ms",
        "one millisecond",
    ),
    _gloo("1 KiB on 2 ranks", "small", 0.1),
    _gloo("24 MiB on 2 ranks", "large", 0.5),
    _gloo("24 MiB between 2 hosts", "large_between_hosts", 1.1),
    _ddp("MLP step, replayed on 2 ranks", "mlp", "replay", "DDP", 0.75),
    _ddp("GPT step, replayed on 2 ranks", "gpt", "replay", "DDP", 1.05),
    Target(
        "The demo's replayed step on global tensors, 2 ranks",
        ("gradients:demo", "global"),
        ("gradients:demo", "by hand"),
        1,
        "ms",
        "`reduce_` by hand",
    ),
    _global_add("handles_us", 1.2, "handles"),
    _global_add("dtensor_us", 1, "DTensor"),
    Target(
        "Growth of the controller while a Llama is loaded, trained, saved and exported",
        ("weights:controller", "growth_mib"),
        ("weights:controller", "model_mib"),
        0.1,
        "MiB",
        "the model's size",
    ),
    *_sharded("Llama's step with `fsdp`", "fsdp", "FSDP2", "ms", (1, 0.75)),
    *_sharded("Llama's step with `tp`", "tp", "DTensor", "ms", (0.8, 0.6)),
    *_sharded("Peak tensor memory with `fsdp`", "peak_memory", "FSDP2", "MiB", (1, 1)),
    _ddp(INDUCTOR, "gpt", "inductor", "DDP", 1),
    _ddp(INDUCTOR, "gpt", "inductor", "compiled DDP", None),
    Target(
        "Peak tensor memory of the GPT step, replayed",
        ("replay:peak_memory", "replay_mib"),
        ("replay:peak_memory", "eager_mib"),
        1,
        "MiB",
        "eager",
    ),
    _same("Kill to next GPT step", "recovery:gpt", "ddp:gpt_start", "seconds", 1, "torchrun start"),
    Target(
        "Training step under `mesh.watch()`",
        ("engine:watched_training", "watched"),
        ("engine:watched_training", "plain"),
        1.02,
        "ms",
        "unwatched",
    ),
    _noticed("SIGKILL", "second", "one second"),
    _noticed("SIGSTOP", "lost_after", "`lost_after`"),
    *map(_scale, ("made", "uploaded")),
    *_planned("one plan for 70B on 512 GPUs", "one_plan", "15 s"),
    *_planned("the search for 8B on 64 GPUs", "search", "2 minutes"),
    *(_accuracy(example, "peak memory", "MiB", 0.02) for example in ("dp", "tp", "pp")),
    *(_accuracy(example, "step time", "ms", 0.2) for example in ("dp", "tp", "pp")),
]


def _against_published(gpu: str, folder: str | None) -> bool:
    if folder is None:
        print(f"\n{gpu.upper()} runs: skipped. Give --{gpu} FOLDER; see published/{gpu}.py.")
        return True
    print(flush=True)
    command = [sys.executable, HERE / "published" / f"{gpu}.py", folder]
    return subprocess.run(command, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("only", nargs="*", help="run the rows that contain one of these texts")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    for gpu in ("a100", "h100"):
        parser.add_argument(f"--{gpu}", metavar="FOLDER", help="published runs, for the simulator")
    options = parser.parse_args()
    folders = {"a100": options.a100, "h100": options.h100}
    for gpu, folder in folders.items():
        if folder is not None and not os.path.isdir(folder):
            parser.error(f"--{gpu} {folder} is not a folder")
    chosen = [
        target
        for target in TARGETS
        if any(text in f"{target.work} {target.against}" for text in options.only or [""])
    ]
    gpus = [g for g in folders if any(text in f"{g.upper()} runs" for text in options.only or [""])]
    if not (chosen or gpus) or options.rounds < 1:
        parser.error("no row matches, or there are no rounds")
    held = compare(chosen, options.rounds) if chosen else True
    for gpu in gpus:
        held &= _against_published(gpu, folders[gpu])
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
