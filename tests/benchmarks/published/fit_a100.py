"""Fits the constants of the a100 preset to the rows that `a100.py` leaves out, and prints them."""

from __future__ import annotations

import argparse
import gc
from pathlib import Path

from a100 import ALL_REDUCE, MANY_NODES, ONE_NODE, Part, recorded
from fitting import Constant, fit

import amonarch

OF_LINKS = [
    Constant("link_efficiency", 0.8, 0.5, 0.92),
    Constant("link_latency", 2e-6, 0.5e-6, 10e-6),
    Constant("collective_overhead", 30e-6, 5e-6, 100e-6),
    Constant("collective_bandwidth", 1e12, 2e11, 2e12),
]
OF_STEPS = [
    Constant("flops_efficiency", 0.8, 0.5, 0.9),
    Constant("memory_efficiency", 0.7, 0.4, 0.9),
    Constant("launch_overhead", 5e-6, 1e-6, 8e-6),
    Constant("dispatch_overhead", 35e-6, 5e-6, 60e-6),
    Constant("network_efficiency", 0.7, 0.3, 0.95),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the workloads")
    options = parser.parse_args()
    gc.set_threshold(100_000)

    def steps(*parts: Part) -> dict[str, list]:
        return {
            part.name: [
                (recorded(r, options.cache), r.seconds) for r in part.fitted(options.folder)
            ]
            for part in parts
        }

    hardware = fit(amonarch.Hardware.preset("a100"), OF_LINKS, steps(ALL_REDUCE), options.rounds)
    fit(hardware, OF_STEPS, steps(ONE_NODE, MANY_NODES), options.rounds)


if __name__ == "__main__":
    main()
