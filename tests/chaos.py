"""Kills and stops the processes of a running job at random moments, and checks every step.

The seed fixes the faults and their delays, though not what the job is doing when each one comes.
"""

import argparse
import collections
import contextlib
import json
import os
import queue
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import chaos_job
import psutil
import torch
from support import ROOT, eventually, is_gone

HANG_SECONDS = 60
#: How often each fault comes.
FAULTS = {"kill": 12, "stop": 4, "kill while recovering": 6, "supervisor": 1, "controller": 1}


class Reference:
    def __init__(self, name):
        self._steps, self._digests = chaos_job.JOBS[name][0](), []

    def digests(self, step):
        while len(self._digests) <= step:
            self._digests.append(next(self._steps))
        return self._digests[step]


class Job:
    """`family` has every process that it was ever seen to have."""

    def __init__(self, name, directory):
        self.name, self.directory = name, directory
        self.family = set()
        self.steps = 0
        self._reference = Reference(name)

    def start(self):
        environment = os.environ | {"TMPDIR": self.directory, "PYTHONPATH": str(ROOT)}
        checkpoint = os.path.join(self.directory, "checkpoint")
        command = [sys.executable, chaos_job.__file__, self.name, checkpoint]
        self.controller = psutil.Popen(command, stdout=subprocess.PIPE, env=environment, text=True)
        self._events = events = queue.SimpleQueue()

        def read(lines):
            with lines:
                for line in lines:
                    events.put(line)
            events.put(None)

        threading.Thread(target=read, args=[self.controller.stdout], daemon=True).start()
        self.next("step", after=0)

    def next(self, kind, after):
        """When the job next said `kind`. Checks each step on the way."""
        deadline = time.monotonic() + HANG_SECONDS
        while True:
            try:
                line = self._events.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                line = ""
            assert line is not None, "the job has exited"
            if not line or time.monotonic() > deadline:
                self.controller.send_signal(signal.SIGUSR1)  # prints its stacks
                time.sleep(1)
                raise AssertionError(f"hang: no {kind} in {HANG_SECONDS} s")
            event = json.loads(line)
            if "step" in event:
                self.steps += 1
                assert event["digests"] == self._reference.digests(event["step"]), f"wrong: {event}"
            if kind in event and event["time"] > after:
                return event["time"]

    def workers(self):
        found = self.controller.children(recursive=True)
        self.family.update(found)
        supervisors = self.controller.children()
        return [p for p in found if p not in supervisors and not is_gone(p.pid)]

    def kill(self):
        """Seconds until nothing is left of it."""
        self.workers()
        began = time.monotonic()
        self.controller.kill()
        self.controller.wait()
        eventually(lambda: not [p for p in self.family if p.is_running() and not is_gone(p.pid)])
        ended = time.monotonic()
        left = [name for name in os.listdir(self.directory) if name.startswith("amonarch")]
        assert not left, f"left behind: {left}"
        return ended - began


def strike(job, fault, rng):
    """Seconds until the fault was noticed, and until the next finished step."""
    time.sleep(rng.uniform(0, 0.25))
    workers, choice = job.workers(), rng.random()
    assert len(workers) == 4, f"leftover or missing processes: {workers}"
    victim, began = workers[int(4 * choice)], time.monotonic()
    if fault == "controller":
        noticed = began + job.kill()
        job.start()
        return noticed - began, time.monotonic() - began
    if fault == "stop":
        victim.suspend()
    else:
        (victim.parent() if fault == "supervisor" else victim).kill()
    noticed = last = job.next("lost", after=began)
    if fault == "kill while recovering":
        time.sleep(rng.uniform(0, 0.3))
        second = rng.random()
        workers = job.workers()
        with contextlib.suppress(psutil.NoSuchProcess):
            last = time.monotonic()
            workers[int(len(workers) * second)].kill()
        last = job.next("lost", after=last)
    return noticed - began, job.next("step", after=last) - began


def run(faults, seed, name="collectives"):
    """The times of each kind of fault, and the number of steps checked."""
    rng, times = random.Random(seed), collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        job = Job(name, directory)
        try:
            job.start()
            for fault in faults:
                times[fault].append(strike(job, fault, rng))
        finally:
            job.kill()
    return times, job.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="for each job")
    parser.add_argument("--jobs", nargs="+", choices=chaos_job.JOBS, default=chaos_job.JOBS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    faults = random.Random(options.seed).choices(list(FAULTS), FAULTS.values(), k=options.faults)
    for name in options.jobs:
        report(name, faults, *run(faults, options.seed, name))


def report(name, faults, times, steps):
    print(f"{name:24}{'count':>6}{'noticed: median':>17}{'longest':>9}{'next step: median':>19}")
    for fault in filter(times.get, FAULTS):
        noticed, resumed = zip(*times[fault], strict=True)
        figures = statistics.median(noticed), max(noticed), statistics.median(resumed)
        print(f"{fault:24}{len(noticed):6}" + "{:15.3f} s{:7.3f} s{:17.3f} s".format(*figures))
    print(f"{len(faults)} faults and {steps} steps: no hang, wrong value or leftover process")


if __name__ == "__main__":
    main()
