"""Tells users' frames from amonarch's."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Iterator
from types import FrameType

OUR_FILES = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LIBRARIES = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")), "<frozen ")


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OUR_FILES)


def is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def nearest_of_ours(frame: FrameType) -> FrameType | None:
    return next(filter(is_ours, outwards(frame)), None)


def called_by(entry: FrameType | None, frame: FrameType | None) -> list[FrameType]:
    """The frames from `frame` out to `entry`, as far as they are free of amonarch's."""
    frames: list[FrameType] = []
    for each in outwards(frame):
        if each is entry:
            return frames
        frames.append(each)
        if is_ours(each):
            frames.clear()
    return frames if entry is None else []
