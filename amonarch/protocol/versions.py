"""The versions that both ends must share, since pickles and op schemas cross the link."""

import sys

import torch

VERSION = "0.1.0"


def versions() -> dict[str, str]:
    return {
        "amonarch": VERSION,
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": torch.__version__.partition("+")[0],
    }
