"""Code that was written for `torchrun` runs in a remote function as it is."""

import runpy

import pytest
import torch
import torch.distributed as dist
from support import assert_same
from torch import nn

import amonarch
from amonarch import OpaqueRef, remote

SCRIPT = """
import os
import torch
from torch import nn
{imports}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
rows = torch.randn(8, 4)
{body}
"""
FSDP2 = SCRIPT.format(
    imports="""
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
""",
    body="""
rank, size = int(os.environ["RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
init_process_group("gloo", rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    model(rows.chunk(size)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
result = model[0].weight.full_tensor().detach()
destroy_process_group()
""",
)
ACCELERATE = SCRIPT.format(
    imports="from accelerate import Accelerator",
    body="""
accelerator = Accelerator(cpu=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(rows, batch_size=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(2):
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
accelerator.wait_for_everyone()
assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1, 2, 3]
result = accelerator.unwrap_model(model)[0].weight.detach()
accelerator.end_training()
""",
)


@pytest.mark.slow
@pytest.mark.parametrize("script", [FSDP2, ACCELERATE], ids=["fsdp2", "accelerate"])
async def test_a_script_trains_as_one_device_does(mesh, script, tmp_path):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    (path := tmp_path / "train.py").write_text(script)
    run = remote(lambda group: runpy.run_path(str(path), run_name="__main__")["result"])
    for _ in range(2):
        results = await run.call_on_all_and_fetch(mesh.process_group())
        assert_same(results, [model[0].weight.detach()] * 4)


def total(group, device="cpu"):
    value = torch.tensor(dist.get_rank(), device=device)
    dist.all_reduce(value, group=group)
    return value.item()


@remote
def make_groups(world):
    pairs = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    return OpaqueRef((pairs[dist.get_rank() in (1, 2)], dist.new_group([0, 1, 2])))


@remote
def totals(groups, device, failing=None):
    if dist.get_rank() == failing:
        raise KeyError("before the collectives")
    return [total(group, device) for group in groups.value if dist.get_rank(group) >= 0]


async def test_new_groups_outlive_their_call_and_a_failure(mesh):
    groups, device = await make_groups(mesh.process_group()), mesh.device.type
    for failing in (3, 0):
        assert await totals.call_on_all_and_fetch(groups, device) == [[3, 3]] * 3 + [[3]]
        with pytest.raises(KeyError, match="before the collectives"):
            await totals.call_on_all_and_fetch(groups, device, failing)


def never_joins(world):
    if dist.get_rank() != 3:
        dist.new_group([1, 2, 3])  # one that no earlier call has connected


def fails_first(world):
    if dist.get_rank() == 1:
        raise KeyError("before new_group")
    dist.new_group([1, 3])


def skips_a_collective(world):
    group = dist.new_group([0, 2])
    if dist.get_rank() == 0:
        total(group)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (never_joins, r"rank 1, 2: makes a group of ranks \[1, 2, 3\]"),
        (fails_first, "before new_group"),
        (skips_a_collective, "rank 2: has returned"),
        (lambda world: dist.init_process_group(rank=7), "rank=7"),
    ],
)
async def test_a_mistake_is_an_error_and_the_next_call_works(mesh, fn, text):
    def good(world):
        groups = [dist.new_group(ranks) for ranks in ([2, 3], [1, 3], [0, 2])]
        return [total(group) for group in groups if dist.get_rank(group) >= 0]

    with pytest.raises(amonarch.RemoteException, match=text):
        await remote(fn)(mesh.process_group())
    results = await remote(good).call_on_all_and_fetch(mesh.process_group())
    assert results == [[2], [4], [5, 2], [5, 4]]
