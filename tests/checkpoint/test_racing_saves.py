"""Two savers in one directory, switched at every call to the file system. No lock helps them."""

import builtins
import contextlib
import itertools
import os
import random
import threading
from pathlib import Path

import torch

from amonarch import CheckpointError
from amonarch.checkpoint import directory as disk
from amonarch.checkpoint import manifest, shards

CALLS = [(os, name) for name in ("scandir", "listdir", "mkdir", "rmdir", "unlink", "replace")]
ENTRIES = {0: manifest.StoredTensor(torch.int64, (), 0)}


def save(path, number):
    folder, value = f"shards-{number:032x}", torch.tensor(number)
    text = manifest.Manifest(folder, [], [{}], [*ENTRIES.values()], {"tensor": 0}).to_json()
    disk.prepare(path, folder)
    with disk.unless_swept(path):
        shards.write(path, f"{folder}/0-0.safetensors", {0: value}, {0: shards.checksums(value)})
    disk.commit(path, folder, ["0-0.safetensors"], text)


def saved(path):
    value = torch.tensor(-1)
    with shards.opened(path, f"{manifest.read(path).folder}/0-0.safetensors") as file:
        file.read(0, (), (), value)
    return int(value)


class Saver(threading.Thread):
    """Makes one call to the file system for each `step`."""

    def __init__(self, path, number):
        super().__init__(daemon=True)
        self.path, self.number, self.committed, self.ended = path, number, False, False
        self.go, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self.paused.acquire()

    def run(self):
        try:
            with contextlib.suppress(CheckpointError):
                save(self.path, self.number)
                self.committed = True
        finally:
            self.ended = True
            self.paused.release()

    def step(self):
        if not self.ended:
            self.go.release()
            self.paused.acquire()


def pausing(call):
    def paused(*args, **kwargs):
        if isinstance(saver := threading.current_thread(), Saver):
            saver.paused.release()
            saver.go.acquire()
        return call(*args, **kwargs)

    return paused


def schedules():
    """Every way to switch twice, and some that switch often."""
    for first, second in itertools.product(range(16), repeat=2):
        yield [0] * first + [1] * second + [0] * 30
    for seed in range(20):
        yield random.Random(seed).choices([0, 1], k=40)


def test_the_directory_holds_a_whole_checkpoint_after_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for module, name in [*CALLS, (builtins, "open")]:
        monkeypatch.setattr(module, name, pausing(getattr(module, name)))
    path, numbers, winners = str(tmp_path), itertools.count(), set()
    save(path, next(numbers))
    for schedule in schedules():
        savers = [Saver(path, next(numbers)) for _ in range(2)]
        allowed = {saved(path), *(saver.number for saver in savers)}
        for which in [*schedule, *[0, 1] * 30]:
            if not savers[which].ended:
                savers[which].step()
                assert saved(path) in allowed
        assert all(saver.ended for saver in savers)
        assert saved(path) in [saver.number for saver in savers if saver.committed]
        winners.add(tuple(saver.committed for saver in savers))
        save(path, last := next(numbers))
        assert sorted(os.listdir(path)) == ["manifest.json", f"shards-{last:032x}"]
    assert winners == {(True, False), (False, True), (True, True)}


def test_what_a_saver_left_at_any_step_is_removed(tmp_path):
    (tmp_path / f"manifest-{1:032x}.draft").touch()
    disk.prepare(str(tmp_path), f"shards-{2:032x}")
    Path(tmp_path, f"shards-{2:032x}", "0-0.safetensors").touch()
    save(str(tmp_path), 3)
    assert sorted(os.listdir(tmp_path)) == ["manifest.json", f"shards-{3:032x}"]
