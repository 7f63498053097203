"""A function's group on a device, when its members learn of a failure at different moments."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import call_on_all

import amonarch
from amonarch import distribute, fetch_all, remote
from amonarch.torch_compat.nccl import Nccl


@remote(propagate=lambda group, x, *_: x.clone())
def total(group, x, failing=None):
    if dist.get_rank() == failing:
        raise ValueError("planned")
    dist.all_reduce(x := x.clone(), group=group)
    return x


def connect_last_until_aborted():
    """Its peers get their communicator, and this rank is still waiting when it hears from them."""
    connect, abort, aborted = Nccl.connect, Nccl.abort, threading.Event()

    def slowly(nccl):
        connect(nccl)
        aborted.wait()

    def noted(nccl):
        abort(nccl)
        patch.stop()
        aborted.set()

    patch = mock.patch.multiple(Nccl, connect=slowly, abort=noted)
    patch.start()


@pytest.mark.parametrize("ranks, device", [(2, "cuda"), (3, "cpu")])
def test_a_member_that_is_still_connecting_leaves_no_peer_waiting(eight, ranks, device):
    mesh = eight.slice(gpu=slice(ranks))
    with amonarch.Stream("unconnected").activate():
        group, x = mesh.process_group(), distribute(torch.ones(4), mesh).to(device)
        call_on_all(mesh.slice(gpu=1), connect_last_until_aborted)
        failed, later = total(group, x, 0), total(group, x)
        assert [row.tolist() for row in fetch_all(later).result(30)] == [[ranks] * 4] * ranks
        with pytest.raises(ValueError, match="planned"):
            fetch_all(failed).result(30)
