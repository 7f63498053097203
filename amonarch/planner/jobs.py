"""What is to be trained, and the choices that make one plan for it."""

from __future__ import annotations

from typing import NamedTuple


class Unplannable(Exception):
    """The command cannot go on. The message says what to change."""


class Choices(NamedTuple):
    """One way to train. `dp` counts the copies of the model, each split over `fsdp` by `tp`."""

    dp: int
    fsdp: int
    tp: int
    micro_batch: int
    accumulation: int
    recompute: bool
    keep_gathered: bool

    @property
    def gpus(self) -> int:
        return self.dp * self.fsdp * self.tp

    @property
    def rows(self) -> int:
        """The sequences of one micro-batch, on all GPUs together."""
        return self.dp * self.fsdp * self.micro_batch

    @property
    def batch(self) -> int:
        return self.rows * self.accumulation

    @property
    def dims(self) -> dict[str, int]:
        """The mesh. The ranks that talk most are neighbours, and so share a host."""
        sizes = {"dp": self.dp, "fsdp": self.fsdp, "tp": self.tp}
        return {name: size for name, size in sizes.items() if size > 1} or {"dp": 1}

    @property
    def splits(self) -> dict[str, int]:
        """How `shard` splits a batch."""
        return {name: 0 for name in self.dims if name != "tp"}

    @property
    def flags(self) -> str:
        """The command's options that fix this plan."""
        return (
            f"--fsdp {self.fsdp} --tp {self.tp} --micro-batch {self.micro_batch} "
            f"--accumulation {self.accumulation} --{'no-' * (not self.recompute)}recompute "
            f"--{'no-' * (not self.keep_gathered)}keep-gathered"
        )

    @property
    def options(self) -> dict[str, str | bool]:
        """For `parallelize`."""
        options: dict[str, str | bool] = {name: name for name in self.dims if name != "dp"}
        return options | {"keep_gathered": True} if self.keep_gathered else options


class Figures(NamedTuple):
    """Of one step, in seconds and bytes. `holders` says what the `peak` is made of.

    `exposed` is the time in which a GPU communicates and does not compute. `ceiling` is the tokens
    a second if the model's own stream never waited. `state` is the parameters and the optimizer's.
    """

    choices: Choices
    seconds: float
    tokens_per_second: float
    ceiling: float
    exposed: float
    peak: int
    state: int
    fits: bool
    holders: dict[str, int]
    forward_flops: float


class Request(NamedTuple):
    """The command's options. The search chooses what is `None`."""

    gpus: int
    seq: int
    batch: int | None = None
    fsdp: int | None = None
    tp: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    recompute: bool | None = None
    keep_gathered: bool | None = None

    def check(self) -> None:
        gpus, degrees = self.gpus, {"--fsdp": self.fsdp, "--tp": self.tp}
        if gpus % ((self.fsdp or 1) * (self.tp or 1)):
            given = " times ".join(f"{flag} {size}" for flag, size in degrees.items() if size)
            raise Unplannable(
                f"{given} does not divide --gpus {gpus}. The degrees must multiply to --gpus, with "
                "plain data parallelism as the factor that is left. Choose divisors of "
                f"{gpus} ({', '.join(map(str, divisors(gpus)))}), or leave them to the search"
            )
        if not any(map(self.micro_batches, self.tp_degrees())):
            raise Unplannable(self.batch_objection())

    def tp_degrees(self) -> list[int]:
        return [self.tp] if self.tp else divisors(self.gpus // (self.fsdp or 1))

    def fsdp_degrees(self, tp: int) -> list[int]:
        return [self.fsdp] if self.fsdp else divisors(self.gpus // tp)

    def micro_batches(self, tp: int) -> list[int]:
        """The sizes that the options allow, smallest first."""
        if self.batch is None:
            return [self.micro_batch] if self.micro_batch else [*_USUAL_MICRO_BATCHES]
        rows, rest = divmod(self.batch, self.gpus // tp)
        return [
            size
            for size in ([] if rest else divisors(rows))
            if self.micro_batch in (None, size) and self.accumulation in (None, rows // size)
        ]

    def choices(self, tp: int, fsdp: int, size: int, recompute: bool, keep: bool) -> Choices:
        width = self.gpus // tp
        accumulation = self.batch // (width * size) if self.batch else self.accumulation or 1
        return Choices(width // fsdp, fsdp, tp, size, accumulation, recompute, keep)

    def batch_objection(self) -> str:
        unit = self.gpus // (self.tp or 1) * (self.micro_batch or 1) * (self.accumulation or 1)
        is_fixed = self.micro_batch and self.accumulation
        return (
            f"--batch {self.batch} does not divide over these GPUs. It counts the sequences of a "
            "step, and must equal --gpus / --tp * --micro-batch * --accumulation. Make it "
            f"{'' if is_fixed else 'a multiple of '}{unit}, or leave it out"
        )


_USUAL_MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
