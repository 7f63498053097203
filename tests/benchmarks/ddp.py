"""The same training steps as hand-written SPMD: `torchrun` with DDP on two ranks."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from harness import median_seconds
from workloads import STEPS, data_parallel


def _torchrun(*arguments: str) -> dict[str, float]:
    # Served by us, since torchrun's own store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=is_host=0"),
        *("--local-addr=127.0.0.1", __file__, str(port), *arguments),
    ]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    del store
    return json.loads(output.stdout.splitlines()[-1])


def mlp() -> dict[str, float]:
    return _torchrun("mlp")


def gpt() -> dict[str, float]:
    return _torchrun("gpt")


def gpt_compiled() -> dict[str, float]:
    return _torchrun("gpt", "compile")


def gpt_start() -> dict[str, float]:
    """Until the first step has finished."""
    began = time.monotonic()
    return {"seconds": _torchrun("gpt", "once")["finished_at"] - began}


def _rank(port: str, name: str, *options: str) -> None:
    store = dist.PrefixStore("ddp", dist.TCPStore("127.0.0.1", int(port)))
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    model, batch, make_optimizer, step = data_parallel(name)
    optimizer = make_optimizer(model.parameters())
    model = torch.nn.parallel.DistributedDataParallel(model)
    if "compile" in options:
        model = torch.compile(model)

    def steps() -> None:
        for _ in range(STEPS[name]):
            step(model, optimizer, lambda: None, *batch)

    if "once" in options:
        step(model, optimizer, lambda: None, *batch)
        figures = {"finished_at": time.monotonic()}
    else:
        figures = {"step_ms": median_seconds(steps, 9) / STEPS[name] * 1e3}
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(*sys.argv[1:])
