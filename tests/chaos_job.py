"""The job that `chaos.py` disturbs. It counts in integers, so any wrong value shows exactly.

It prints a JSON line for each step and each loss, and resumes from the directory that it is given.
"""

import faulthandler
import itertools
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import amonarch

PRIME = 1_000_003
SIZE = 1 << 17
LOST_AFTER = 1.0


def first_state():
    """For all four ranks, as `[dp, pp, element]`."""
    return torch.arange(4 * SIZE).view(2, 2, SIZE) * 7919 % PRIME


def digest(state):
    return (state * torch.arange(1, SIZE + 1) % PRIME).sum(-1)


def local_step(state, number):
    state = (state * 3 + state.sum(0, keepdim=True) + state.amax(1, keepdim=True) + number) % PRIME
    state = (state + state[:, :1] * 5) % PRIME
    return (state + state.sum((0, 1)) if number % 2 else state + 1) % PRIME


def add_everyone(group, tensor):
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    tensor += total


def say(**event):
    print(json.dumps(event | {"time": time.monotonic()}), flush=True)


def run(mesh, directory):
    side, hosted = amonarch.Stream("side"), amonarch.remote(add_everyone, mutates=["tensor"])
    state = amonarch.distribute(first_state(), mesh, {"dp": 0, "pp": 1}).view(SIZE)

    @amonarch.compile
    def replayed(number):
        lent, borrow = side.borrow(state)
        with borrow, side.activate():
            largest = lent.reduce("pp", "max")
            largest = largest.to_mesh(mesh, amonarch.Stream("main"))
        state.copy_((state * 3 + state.reduce("dp") + largest + number) % PRIME)

    def step(number):
        replayed(amonarch.distribute(torch.tensor([number]), mesh))
        state.add_(state.slice_mesh(pp=0).to_mesh(mesh) * 5).remainder_(PRIME)
        hosted(mesh.process_group(), state) if number % 2 else state.add_(1)
        state.remainder_(PRIME)
        return digest(torch.stack(amonarch.fetch_all(state).result())).tolist()

    if not os.path.exists(os.path.join(directory, "manifest.json")):
        amonarch.save({"state": state, "done": 0}, directory).result()
    while True:
        try:
            mesh.restart().result()
            done = amonarch.load(directory, into={"state": state, "done": 0}).result()["done"]
            for number in itertools.count(done):
                say(step=number, digests=step(number))
                if number % 3 == 0:  # not awaited, so that faults find saves under way
                    amonarch.save({"state": state, "done": number + 1}, directory)
        except amonarch.WorkerLost as error:
            say(lost=error.rank)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    with amonarch.local_mesh(dp=2, pp=2, device="cpu", lost_after=LOST_AFTER) as mesh:
        run(mesh, sys.argv[1])
