"""Replacing the checkpoint in a directory. One rename of the manifest is the commit."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator

from amonarch.checkpoint import manifest
from amonarch.checkpoint.shards import new_file
from amonarch.errors import CheckpointError

_DRAFT = "manifest.draft"


def resolve(directory: str | os.PathLike[str]) -> str:
    """The one name that the controller and the workers use for it."""
    return os.path.realpath(os.path.expanduser(os.fsdecode(directory)))


def prepare(directory: str, folder: str) -> None:
    """Makes `folder`. Leftovers go first, since they may be what has filled the disk."""
    _make(directory)
    with _locked(directory):
        try:
            _sweep(directory, keep=manifest.read(directory).folder)
        except FileNotFoundError:
            _sweep(directory, keep=None)
        except CheckpointError:  # nothing tells which folder is in use, so all stay for now
            _check_ours(directory)
        os.mkdir(os.path.join(directory, folder))


def commit(directory: str, folder: str, files: Iterable[str], text: bytes) -> None:
    inside = os.path.join(directory, folder)
    with _locked(directory):
        present = os.listdir(inside) if os.path.isdir(inside) else None
        if present is None or set(files).difference(present):
            raise CheckpointError(
                f"files that this save wrote to {inside} are not there. Every worker must see the "
                "same directory, and only one controller at a time may save to it"
            )
        with new_file(os.path.join(inside, _DRAFT)) as file:
            file.write(text)
        _sync(inside)
        _sync(directory)
        os.replace(os.path.join(inside, _DRAFT), os.path.join(directory, manifest.NAME))
        _sync(directory)  # or a power cut could keep the sweep and lose the rename
        _sweep(directory, keep=folder)


def _make(directory: str) -> None:
    if not os.path.isdir(directory):
        _make(os.path.dirname(directory))
        os.makedirs(directory, exist_ok=True)
        _sync(os.path.dirname(directory))


def _check_ours(directory: str) -> None:
    """A damaged manifest may be replaced, but another program's file of that name may not."""
    path = os.path.join(directory, manifest.NAME)
    if not _folders(directory):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if manifest.FORMAT.encode() in file.read(256):
                    return
        raise FileExistsError(f"{path} is not a checkpoint's manifest; save to another directory")


def _folders(directory: str) -> list[str]:
    with os.scandir(directory) as entries:
        return [
            entry.name
            for entry in entries
            if manifest.FOLDER.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
        ]


def _sweep(directory: str, keep: str | None) -> None:
    """Removes only names that a save makes. What will not go is left for the next save."""
    for folder in set(_folders(directory)) - {keep}:
        inside = os.path.join(directory, folder)
        with contextlib.suppress(OSError):
            for name in os.listdir(inside):
                if name == _DRAFT or manifest.SHARD.fullmatch(name):
                    os.unlink(os.path.join(inside, name))
            os.rmdir(inside)


@contextlib.contextmanager
def _descriptor(directory: str) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(directory: str) -> Iterator[None]:
    """Keeps another controller's sweep from falling between a commit's check and its rename."""
    with _descriptor(directory) as descriptor:
        with contextlib.suppress(OSError):  # not every file system can lock a directory
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a forked child may share the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _sync(directory: str) -> None:
    with _descriptor(directory) as descriptor:
        os.fsync(descriptor)
