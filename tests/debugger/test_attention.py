"""Which waits count as a cell's own."""

import asyncio

import pytest

from amonarch.controller import future
from amonarch.debugger.attention import Cell


async def in_group(pending):
    async with asyncio.TaskGroup() as group:
        group.create_task(wait(pending))


async def wait(pending):
    await pending


WAYS = {
    "directly": (lambda pending, task: pending, True),
    "task": (lambda pending, task: task, True),
    "gather": (lambda pending, task: asyncio.gather(asyncio.sleep(60), task), True),
    "wait": (lambda pending, task: asyncio.wait([task]), True),
    "wait_for": (lambda pending, task: asyncio.wait_for(pending, 60), True),
    "shield": (lambda pending, task: asyncio.shield(task), True),
    "group": (lambda pending, task: in_group(pending), True),
    "sleep": (lambda pending, task: asyncio.sleep(60), False),
    "another task": (lambda pending, task: asyncio.gather(asyncio.sleep(60)), False),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_cell_is_behind_only_what_it_waits_for(way):
    pending, cells, (start, expected) = future.Future(str), [], WAYS[way]

    async def run_cell():
        cells.append(Cell())
        await start(pending, asyncio.create_task(wait(pending)))

    running = asyncio.create_task(run_cell())
    for _ in range(10):
        await asyncio.sleep(0)
    waits = [each for each in future.waits if each.future is pending]
    assert waits and any(map(cells[0].is_behind, waits)) == expected
    running.cancel()
    future.settle(pending, None)
    await asyncio.wait([running])
