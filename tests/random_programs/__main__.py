"""`make soak`: many random programs. Prints each that fails, shrunk, and what they all met."""

import argparse
import functools
import math
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from random_programs.model import MODES
from random_programs.soak import run_job

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", type=Path, help="run and shrink these programs instead")
parser.add_argument("--programs", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--jobs", type=int, default=2, help="each has a mesh of four workers")
parser.add_argument("--failures", type=int, default=5, help="a job stops after this many")
parser.add_argument("--minutes", type=float, default=math.inf, help="or after this long")
parser.add_argument("--apart", action="store_true", help="use gloo, as between hosts")
parser.add_argument(
    "--low-thresholds", action="store_true", help="treat small tensors as large, as odd jobs do"
)
options = parser.parse_args()
if not 1 <= options.jobs <= options.programs:
    parser.error("--jobs must be at least 1, and at most --programs")

start = time.monotonic()
if options.files or options.jobs == 1:
    counts = run_job(options, 0)
else:
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        counts = sum(pool.map(functools.partial(run_job, options), range(options.jobs)), Counter())
for name, count in sorted(counts.items()):
    print(f"{count:9} {name}")
failures = counts["programs that failed"]
print(f"{failures} of {counts['programs']} programs failed, in {time.monotonic() - start:.0f} s")
# The model gives up on what it cannot predict, so a fault in it could pass for success.
if not failures and counts["runs compared to the end"] < 0.8 * len(MODES) * counts["programs"]:
    sys.exit("under 80% of the runs were compared to their end; see why the model gave up")
sys.exit(bool(failures))
