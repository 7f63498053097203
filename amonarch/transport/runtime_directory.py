"""The directory in which a user's controllers keep their sockets for the command line."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import time
from pathlib import Path

# A process that is killed closes its descriptors one after another.
_DYING = 0.2


def _path() -> Path:
    # Not under `TMPDIR`, which a batch job and a login shell seldom share.
    return Path(os.environ.get("AMONARCH_RUNTIME_DIR") or f"/tmp/amonarch.{os.getuid()}")


def directory() -> Path:
    path = _path()
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"{path} must be a directory that only you can use; "
            "run chmod 700 on it, or set AMONARCH_RUNTIME_DIR to another"
        )
    return path


def tidy_after(controller: int) -> None:
    """Removes the sockets that the process with this id left on this host, if it is dead."""
    with contextlib.suppress(OSError):
        if sockets := _path().is_dir() and list(directory().glob(f"{controller}-*.sock")):
            time.sleep(_DYING)
            for path in sockets:
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                        path.unlink(missing_ok=True)
