"""What amonarch is measured against: local torch, torch RPC and Monarch."""

from __future__ import annotations

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import torch
from harness import median_seconds
from torch.distributed import rpc
from workloads import ADDS, add_chain, mlp, mlp_step


def local() -> dict[str, float]:
    model, inputs, labels = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def steps() -> None:
        for _ in range(50):
            mlp_step(model, optimizer, inputs, labels)

    return {"step_ms": median_seconds(steps, 7) / 50 * 1e3}


def import_torch() -> dict[str, float]:
    command = [sys.executable, "-c", "import torch"]
    return {"seconds": median_seconds(lambda: subprocess.run(command, check=True), 1, warmup=0)}


_held: dict[str, torch.Tensor] = {}


def _put(name: str, tensor: torch.Tensor) -> None:
    _held[name] = tensor


def _get(name: str) -> torch.Tensor:
    return _held[name]


def _join_rpc(rank: int, directory: str) -> None:
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{directory}/store")
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)


def _serve_rpc(directory: str) -> None:
    _join_rpc(1, directory)
    rpc.shutdown()


@contextlib.contextmanager
def rpc_server() -> Iterator[tuple[Callable, Callable]]:
    """Functions that put a tensor in another process by torch RPC, and get it back."""
    with tempfile.TemporaryDirectory() as directory:
        server = multiprocessing.get_context("spawn").Process(target=_serve_rpc, args=(directory,))
        server.start()
        _join_rpc(0, directory)
        yield (
            lambda tensor: rpc.rpc_sync("rank1", _put, ("held", tensor)),
            lambda: rpc.rpc_sync("rank1", _get, ("held",)),
        )
        rpc.shutdown()
        server.join()


def monarch_engine() -> dict[str, float]:
    import monarch
    from monarch.actor import this_host
    from monarch.common._coalescing import compile as monarch_compile
    from monarch.mesh_controller import spawn_tensor_engine

    mesh = spawn_tensor_engine(this_host().spawn_procs(per_host={"gpus": 1}))
    with mesh.activate():
        a, x = torch.zeros(4), torch.ones(4)
        monarch.inspect(add_chain(a, x, 200))
        add = median_seconds(lambda: monarch.inspect(add_chain(a, x)), 1, warmup=0)
        chain = monarch_compile(lambda a: add_chain(a, x, 100))

        def replays() -> None:
            total = a
            for _ in range(50):
                total = chain(total)
            monarch.inspect(total)

        replay = median_seconds(replays, 5)
    mesh.exit()
    return {"add_us": add / ADDS * 1e6, "replay_us": replay / 5000 * 1e6}
