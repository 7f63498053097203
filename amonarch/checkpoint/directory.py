"""Replacing the checkpoint in a directory, safely beside other savers and with no lock.

A save makes an empty draft before its folder, and commits by renaming that draft over the
manifest. Nothing makes a draft a second time, so a folder without one has been committed already or
never will be. A sweep first removes the drafts, and only then asks which folder the manifest names.

This relies on an atomic rename, and has not been tested on a network file system.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from amonarch.checkpoint import manifest
from amonarch.errors import CheckpointError

_DRAFT = re.compile(r"manifest-([0-9a-f]{32})\.draft")


def resolve(directory: str | os.PathLike[str]) -> str:
    """The one name that the controller and the workers use for it."""
    return os.path.realpath(os.path.expanduser(os.fsdecode(directory)))


def prepare(directory: str, folder: str) -> None:
    """Makes `folder`. Leftovers go first, since they may be what has filled the disk."""
    _make(directory)
    try:
        _sweep(directory, _folders(directory))
    except CheckpointError:  # nothing tells which folder is in use, so all stay for now
        _check_ours(directory)
    open(_draft_of(directory, folder), "xb").close()
    os.mkdir(os.path.join(directory, folder))


def commit(directory: str, folder: str, files: Iterable[str], text: bytes) -> None:
    inside, draft = os.path.join(directory, folder), _draft_of(directory, folder)
    with unless_swept(directory):
        if set(files).difference(os.listdir(inside)):
            raise FileNotFoundError
        with open(draft, "r+b") as file:  # which does not create it
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        sync(inside)
        sync(directory)
        older = _folders(directory)  # now, so that a save which follows this one is spared
        os.replace(draft, os.path.join(directory, manifest.NAME))
    sync(directory)
    with contextlib.suppress(CheckpointError, OSError):  # this save has succeeded, come what may
        _sweep(directory, older, synced=folder)


@contextlib.contextmanager
def unless_swept(directory: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(
            f"the files of this save are not in {directory}, so it was not committed. Either "
            "another controller's save has overtaken it (let one controller at a time save there), "
            "or the workers do not all see the same directory"
        ) from None


def _draft_of(directory: str, folder: str) -> str:
    return os.path.join(directory, f"manifest-{folder.removeprefix('shards-')}.draft")


def _make(directory: str) -> None:
    if not os.path.isdir(directory):
        _make(os.path.dirname(directory))
        os.makedirs(directory, exist_ok=True)
        sync(os.path.dirname(directory))


def _check_ours(directory: str) -> None:
    """A damaged manifest may be replaced, but another program's file of that name may not."""
    path = os.path.join(directory, manifest.NAME)
    if not _folders(directory):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if manifest.FORMAT.encode() in file.read(256):
                    return
        raise FileExistsError(f"{path} is not a checkpoint's manifest; save to another directory")


def _folders(directory: str) -> set[str]:
    """Those of all saves, with any that has come no further than its draft."""
    found = set()
    with os.scandir(directory) as entries:
        for entry in entries:
            if draft := _DRAFT.fullmatch(entry.name):
                found.add(f"shards-{draft[1]}")
            elif manifest.FOLDER.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                found.add(entry.name)
    return found


def _sweep(directory: str, folders: set[str], synced: str | None = None) -> None:
    """Removes only names that a save makes. What will not go is left for the next save."""
    barred = set()
    for folder in folders:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_draft_of(directory, folder))
            barred.add(folder)
    try:
        current = manifest.read(directory).folder
    except FileNotFoundError:
        current = None
    if barred - {current} and current != synced:
        sync(directory)  # or a power cut could keep the sweep and lose another saver's rename
    for folder in barred - {current}:
        inside = os.path.join(directory, folder)
        with contextlib.suppress(OSError):
            for name in () if os.path.islink(inside) else os.listdir(inside):
                if manifest.SHARD.fullmatch(name):
                    os.unlink(os.path.join(inside, name))
            os.rmdir(inside)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
