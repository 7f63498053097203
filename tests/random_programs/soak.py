"""One job of the soak: programs on a mesh of its own."""

import contextlib
import gc
import os
import time
import traceback
from collections import Counter

import amonarch
from random_programs import thresholds
from random_programs.checking import Checker, Mismatch, shrink
from random_programs.machine import Program, programs
from random_programs.model import MODES
from random_programs.values import changed


class Soak:
    """Starts new workers when a program has hung or killed the last ones."""

    def __init__(self, low_thresholds, apart=False):
        self._low_thresholds, self._apart = low_thresholds, apart
        self.counts = Counter()
        self._stack = contextlib.ExitStack()
        self._checker = None

    def failure_of(self, source, **options):
        if self._checker is None:
            mesh = self._stack.enter_context(amonarch.local_mesh(dp=2, tp=2, device="cpu"))
            if self._low_thresholds:
                thresholds.apply(mesh)
            if self._apart:
                thresholds.apply(mesh, thresholds.APART)
            self._checker = Checker(mesh)
        self._checker.counts = self.counts
        gc.freeze()  # so that the search for leaks visits only what this program makes
        try:
            self._checker.check(source, **options)
            return None
        except Mismatch as error:
            kind, text = error.kind, str(error)
        except Exception as error:
            kind, text = type(error).__name__, traceback.format_exc()
        if "hang" in kind or "WorkerLost" in text or "WorkerLost" in kind:
            self.close()
        else:
            self._checker = Checker(self._checker.mesh)
        return kind, text

    def close(self):
        self._checker = None
        # An error leaves the block, so that it does not wait for work that may never end.
        with contextlib.suppress(InterruptedError), self._stack:
            raise InterruptedError

    def shrunk(self, source, kind):
        mode = kind.partition(":")[0]
        options = {"modes": [mode]} if mode in MODES else {}
        return shrink(source, lambda text: (self.failure_of(text, **options) or [""])[0] == kind)


def run_job(options, job):
    """What its programs held and met."""
    if hasattr(os, "SCHED_BATCH"):  # gloo's threads spin on a lock whose holder they preempted
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    given = [Program(path.read_text(), []) for path in options.files]
    share = len(range(job, options.programs, options.jobs))
    low_thresholds = options.low_thresholds or job % 2 == 1
    start = time.monotonic()
    with contextlib.closing(Soak(low_thresholds, options.apart)) as soak:
        counts = soak.counts
        for number, (source, kinds) in enumerate(
            given or programs(share, f"{options.seed} {job}"), 1
        ):
            counts.update(["programs", *(f"step {kind}" for kind in kinds)])
            counts["lines"] += len(source.splitlines())
            if failure := soak.failure_of(source):
                counts["programs that failed"] += 1
                if "hang" not in failure[0] and "WorkerLost" not in str(failure):  # slow to retry
                    with changed(soak, "counts", Counter()):
                        source = soak.shrunk(source, failure[0])
                        failure = soak.failure_of(source) or failure
                print(
                    f"\n# Program {number} of job {job} fails:\n{source}\n\n{failure[1]}",
                    flush=True,
                )
                if counts["programs that failed"] == options.failures:
                    break
            if number % 250 == 0:
                print(f"job {job}: {number} programs, {time.monotonic() - start:.0f} s", flush=True)
            if time.monotonic() - start > 60 * options.minutes:
                break
    return counts
