"""The same work as hand-written SPMD: `torchrun` on two ranks, with DDP or gloo alone."""

from __future__ import annotations

import contextlib
import datetime
import os
import pkgutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from workloads import data_parallel

_PATIENCE = datetime.timedelta(minutes=10)


@contextlib.contextmanager
def job(
    name: str, *options: str, address: str = "127.0.0.1", hosts: Sequence[Sequence[str]] = ((),)
) -> Iterator[Callable[[int], None]]:
    """A function that has the ranks take so many steps. Between its calls they are idle.

    Each of `hosts` is the start of a command that runs there. They reach this one at `address`.
    """
    # Served by us, since torchrun's own store would listen on every interface.
    listener = socket.create_server((address, 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    store = dist.TCPStore(
        address, port, is_master=True, master_listen_fd=descriptor, timeout=_PATIENCE
    )
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *(f"--nnodes={len(hosts)}", f"--nproc-per-node={2 // len(hosts)}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={address}:{port}", "--rdzv-conf=is_host=0"),
        *("--local-addr=127.0.0.1", __file__, address, str(port), name, *options),
    ]
    turns = 0

    def steps(count: int) -> None:
        nonlocal turns
        turns += 1
        store.set(f"steps {turns}", str(count))
        store.wait([f"done {turns} {rank}" for rank in range(2)])

    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(subprocess.Popen([*host, *command], env=environment))
            for host in hosts
        ]
        try:
            yield steps
            steps(0)
        except BaseException:
            for agent in agents:
                agent.terminate()
            raise


def gpt_start() -> dict[str, float]:
    """Until the first step has finished."""
    began = time.monotonic()
    with job("gpt") as steps:
        steps(1)
        return {"seconds": time.monotonic() - began}


def _training(name: str, *options: str) -> Callable[[], object]:
    model, batch, make_optimizer, step = data_parallel(name)
    optimizer = make_optimizer(model.parameters())
    model = torch.nn.parallel.DistributedDataParallel(model)
    if "compile" in options:
        model = torch.compile(model)
    return lambda: step(model, optimizer, lambda: None, *batch)


def _all_reduce(_: str, floats: str) -> Callable[[], object]:
    tensor = torch.zeros(int(floats))
    return lambda: dist.all_reduce(tensor)


def _rank(address: str, port: str, name: str, *options: str) -> None:
    rank = int(os.environ["RANK"])
    store = dist.TCPStore(address, int(port), timeout=_PATIENCE)
    dist.init_process_group("gloo", store=dist.PrefixStore("ddp", store), rank=rank, world_size=2)
    if ":" in name:  # `module:function`, which returns the step
        step = pkgutil.resolve_name(name)(*options)
    else:
        step = (_all_reduce if name == "all_reduce" else _training)(name, *options)

    turn, count = 0, None
    while count != 0:
        turn += 1
        count = int(store.get(f"steps {turn}"))
        for _ in range(count):
            step()
        store.set(f"done {turn} {rank}", "")
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(*sys.argv[1:])
