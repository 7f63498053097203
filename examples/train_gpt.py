"""`amonarch demo` as a script. The training loop is in `amonarch/demo/training.py`."""

import sys

from amonarch import cli
from amonarch.demo.training import ROWS_PER_WORKER, STEPS_AHEAD, main, make_optimizer, train

__all__ = ["ROWS_PER_WORKER", "STEPS_AHEAD", "main", "make_optimizer", "train"]

if __name__ == "__main__":
    sys.exit(cli.main(["demo", *sys.argv[1:]]))
