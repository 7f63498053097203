"""`reduce_` on two ranks, beside gloo's all-reduce under `torchrun`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import subprocess
import sys

import ddp
import torch
from harness import HERE, in_turns

import amonarch

#: Floats in a tensor, and collectives in a turn.
SMALL, LARGE = (256, 1000), (6 << 20, 10)
_CLUSTER = HERE.parent / "cluster"


def _against_gloo(mesh: amonarch.DeviceMesh, work: tuple[int, int], **where) -> dict[str, float]:
    floats, count = work
    x = amonarch.distribute(torch.zeros(2 * floats), mesh, {"dp": 0})

    def ours() -> None:
        for _ in range(count):
            x.reduce_("dp")
        amonarch.ready(x).result()

    with ddp.job("all_reduce", str(floats), **where) as theirs:
        seconds = in_turns({"reduce_": ours, "gloo": functools.partial(theirs, count)}, 11)
    return {name: 1e6 * value / count for name, value in seconds.items()}


def _on_one_host(work: tuple[int, int]) -> dict[str, float]:
    with amonarch.local_mesh(dp=2, device="cpu", threads=1) as mesh:
        return _against_gloo(mesh, work)


def small() -> dict[str, float]:
    return _on_one_host(SMALL)


def large() -> dict[str, float]:
    return _on_one_host(LARGE)


def large_between_hosts() -> dict[str, float] | None:
    """`None` without the right to make network namespaces."""
    if subprocess.run([_CLUSTER / "isolated", "true"], check=False).returncode:
        return None
    command = [_CLUSTER / "isolated", sys.executable, __file__]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def _in_namespaces() -> dict[str, float]:
    sys.path.append(str(_CLUSTER))
    import hosts

    key = secrets.token_hex()
    os.environ.update(AMONARCH_KEY=key, GLOO_SOCKET_IFNAME="eth1")
    hosts.create_switches()
    two = [hosts.Host(number) for number in range(2)]
    opening = amonarch.listen_mesh(f"{hosts.HERE}:0", key=key, dp=2, device="cpu", threads=1)
    with contextlib.ExitStack() as stack:
        for rank, host in enumerate(two):
            host.create()
            worker = ["-m", "amonarch", "worker", f"--connect={opening.address}", f"--rank={rank}"]
            process = stack.enter_context(subprocess.Popen(host.command(sys.executable, *worker)))
            stack.callback(process.terminate)
        with opening as mesh:
            return _against_gloo(mesh, LARGE, address=hosts.HERE, hosts=[h.command() for h in two])


if __name__ == "__main__":
    print(json.dumps(_in_namespaces()))
