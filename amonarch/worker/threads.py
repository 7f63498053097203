"""Threads that end when they are not needed, and a spare for when none can be started."""

from __future__ import annotations

import os
import queue
import threading
import traceback
from collections.abc import Callable

Job = Callable[[], None]
#: Runs a job, and reports a fault in it.
Guard = Callable[[Job], None]


def start_vital(job: Job, name: str) -> threading.Thread:
    """If `job` raises, the process exits, since whatever counts on it would wait for good."""

    def run() -> None:
        try:
            job()
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(1)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class Spare:
    """A thread that starts with the worker. It runs the jobs of all who have none, in turn.

    That cannot deadlock while each job waits only for earlier ones, as commands do.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.thread = start_vital(self._serve, "amonarch-spare")

    def put(self, job: Job) -> None:
        self._jobs.put(job)

    def start(self, job: Job, name: str) -> threading.Thread | None:
        """Runs `job` on a new thread, if one can be had."""
        try:
            return start_vital(lambda: self._guard(job), name)
        except (RuntimeError, MemoryError):
            return None

    def run_aside(self, job: Job) -> None:
        """On a new thread, or else on this one."""
        if self.start(job, "amonarch-aside") is None:
            self.put(job)

    def _serve(self) -> None:
        while True:
            self._guard(self._jobs.get())


class JobQueue:
    """Runs jobs in order. `enter` is called on a thread before it takes them over."""

    def __init__(self, name: str, enter: Job, spare: Spare) -> None:
        self._name = name
        self._enter = enter
        self._spare = spare
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._own: threading.Thread | None = None
        self._with_spare = 0

    @property
    def thread(self) -> threading.Thread:
        return self._own or self._spare.thread

    def find_thread(self) -> bool:
        """False if jobs go to the spare for now."""
        if self._own is None:
            with self._lock:
                self._start()
        return self._own is not None

    def put(self, job: Job) -> None:
        with self._lock:
            if self._own is None and not self._start():
                self._with_spare += 1
                self._spare.put(lambda: self._run_as_guest(job))
            else:
                self._jobs.put(job)

    def _start(self) -> bool:
        if self._own is None and not self._with_spare:
            self._own = self._spare.start(self._serve, self._name)
        return self._own is not None

    def rest(self) -> None:
        """Ends the thread after the jobs so far, unless more come. A later job starts another."""
        with self._lock:
            if self._own is not None:
                self._jobs.put(None)

    def _serve(self) -> None:
        self._enter()
        jobs = self._jobs
        while True:
            if (job := jobs.get()) is not None:
                job()
                del job  # which may hold a tensor
                continue
            with self._lock:
                if jobs.empty():
                    self._own = None
                    return

    def _run_as_guest(self, job: Job) -> None:
        self._enter()
        job()
        with self._lock:
            self._with_spare -= 1
