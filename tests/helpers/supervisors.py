"""Runs `amonarch worker` in forks of one process, since each start would import torch again."""

import contextlib
import multiprocessing
import os
import secrets
import sys

import cloudpickle
import psutil

from amonarch import fetch_all
from amonarch.cli import main

KEY = secrets.token_hex()

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["amonarch.cli", "pytest", "cryptography.x509"])


class Processes:
    """Those of one test. Their output goes to files in `directory`."""

    def __init__(self, directory):
        self._directory = directory
        self.started = []

    def call(self, function):
        log = self._directory / f"process-{len(self.started)}.log"
        log.touch()
        process = _forks.Process(target=_call, args=(cloudpickle.dumps(function), log))
        process.start()
        self.started.append(started := Process(process, log))
        return started

    def worker(self, address, rank=None, *options, key=KEY, first=lambda: None, env=()):
        """`first` runs in the new process, before the command."""
        ranks = [] if rank is None else [f"--rank={rank}"]

        def serve():
            os.environ.update(env, AMONARCH_KEY=key)
            first()
            return main(["worker", f"--connect={address}", *ranks, *options])

        return self.call(serve)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            process.kill()


class Process:
    def __init__(self, process, log):
        self._process = process
        self._log = log
        self.pid = process.pid

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        self._process.join(60)
        assert self._process.exitcode is not None, self.output
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


def _call(pickled, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(output, standard)
    sys.exit(cloudpickle.loads(pickled)())


def family(*pids):
    """These processes and their descendants."""
    found = set(pids)
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {child.pid for child in psutil.Process(pid).children(recursive=True)}
    return found


def sockets(pids, status):
    return [
        connection
        for pid in pids
        for connection in psutil.Process(pid).net_connections()
        if connection.status == status
    ]


def assert_works(mesh):
    sums = fetch_all((mesh.rank("n") + 1).reduce("n")).result()
    assert sums == [sum(range(mesh.size() + 1))] * mesh.size()
