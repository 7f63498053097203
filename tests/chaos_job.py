"""The jobs that `chaos.py` disturbs. They count in integers, so any wrong value shows exactly.

A job prints a JSON line for each step and each loss, and resumes from the directory it is given.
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
from torch import nn

import amonarch

PRIME = 1_000_003
SIZE = 1 << 17
BATCH = (5, 9)
LOST_AFTER = 1.0


def say(**event):
    print(json.dumps(event | {"time": time.monotonic()}), flush=True)


def digest(values):
    return (values.long() * torch.arange(1, values.shape[-1] + 1) % PRIME).sum(-1)


def first_state():
    """For all four ranks, as `[dp, pp, element]`."""
    return torch.arange(4 * SIZE).view(2, 2, SIZE) * 7919 % PRIME


def count_locally():
    state = first_state()
    for number in itertools.count():
        state = state * 3 + state.sum(0, keepdim=True) + state.amax(1, keepdim=True) + number
        state = (state + state[:, :1] * 5) % PRIME
        state = (state + state.sum((0, 1)) if number % 2 else state + 1) % PRIME
        yield digest(state).flatten().tolist()


def add_everyone(group, tensor):
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    tensor += total


def count_on(mesh):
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

    return state, step


def small_integers(shape, seed):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).double()


def first_model():
    blocks = (nn.Sequential(nn.Linear(9, 14), nn.ReLU(), nn.Linear(14, 9)) for _ in range(2))
    model = nn.Sequential(*blocks).double()
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = small_integers(parameter.shape, seed)
    return model


def training_step(model):
    """The weights stay small integers, so sums are exact in any order."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch) * batch).sum()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.remainder_(7).sub_(3)
        return loss.detach()

    return step


def digests_of(loss, parameters):
    return [loss.item(), *(digest(parameter.flatten()).item() for parameter in parameters)]


def train_locally():
    step = training_step(model := first_model())
    for number in itertools.count():
        yield digests_of(step(small_integers(BATCH, number)), model.parameters())


def train_on(mesh):
    plan = {"*.0": "colwise", "*.2": "rowwise"}
    model = amonarch.parallelize(first_model(), mesh, fsdp="dp", tp="pp", plan=plan)
    eager = training_step(model)
    replayed = amonarch.compile(eager)

    def step(number):
        batch = amonarch.shard(small_integers(BATCH, number), mesh, dp=0)
        loss = (replayed if number % 2 else eager)(batch)
        return digests_of(*amonarch.fetch((loss, [*model.parameters()])).result())

    return model.state_dict(), step


#: What gives each step's digests in one process, and what makes the state and the step on a mesh.
JOBS = {"collectives": (count_locally, count_on), "model": (train_locally, train_on)}


def run(mesh, name, directory):
    state, step = JOBS[name][1](mesh)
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
        run(mesh, *sys.argv[1:])
