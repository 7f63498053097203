"""Which meshes a cell replaces. The meshes here have a controller and no workers."""

from types import SimpleNamespace

import pytest
import torch
from support import Gate

import amonarch
from amonarch.api.worlds import whole_mesh
from amonarch.checkpoint import leaving
from amonarch.controller.controller import Controller
from amonarch.controller.future import combine
from amonarch.notebook.replacement import Meshes
from amonarch.protocol.geometry import Layout


def survivors(cells):
    """Runs the cells, and gives the numbers of the meshes that stay open. `id:` names a cell."""
    meshes, made = Meshes(), []

    def start():
        layout = Layout.of({"gpu": 2})
        network = SimpleNamespace(stop=lambda drain: combine([], lambda _: None))
        made.append(whole_mesh(Controller(layout, network), "cpu", None))
        meshes.started(made[-1])
        return made[-1]

    variables = {"start": start, "Holder": SimpleNamespace}
    for cell in cells:
        *cell_id, source = cell.split(": ")
        exec(source, {"amonarch": amonarch}, variables)
        meshes.cell_ended({source, *cell_id}, variables)
    amonarch.set_default_mesh(None)
    return [made.index(mesh) for mesh in meshes.open()]


@pytest.mark.parametrize(
    "cells",
    [
        ["m = start()", "m = start()"],
        ["m = start()", "m = start()  # edited"],
        ["m = start()", "del m", "m = start()  # edited"],
        ["m = start()", "half = m(gpu=0); trainer = Holder(mesh=m)", "m = start()"],
        ["m = start().rename(gpu='dp')", "m = start().rename(gpu='tp')"],
        ["amonarch.set_default_mesh(start())"] * 2,
        ["amonarch.set_default_mesh(start())", "amonarch.set_default_mesh(start())  # edited"],
        ["7: trainer = Holder(mesh=start())", "7: trainer = Holder(mesh=start(), lr=1)"],
    ],
)
def test_a_replaced_mesh_is_closed(cells):
    assert survivors(cells) == [1]


@pytest.mark.parametrize(
    "cells",
    [
        ["a = start()", "b = start()"],
        ["a = start(); b = start()"],
        ["7: a = start()", "7: b = start()"],
        ["m = start()", "first = m", "m = start()"],
        ["all = []", "all.append(start())", "all.append(start())"],
        ["m = start(); a = Holder(mesh=m)", "m = start(); b = Holder(mesh=m)"],
        ["x = Holder(mesh=start())", "y = Holder(mesh=start())"],
    ],
)
def test_a_second_mesh_made_on_purpose_leaves_the_first_open(cells):
    assert survivors(cells) == [0, 1]


@pytest.mark.slow
def test_a_replaced_mesh_finishes_its_saves(tmp_path, monkeypatch):
    meshes, gate = Meshes(), Gate(tmp_path)
    monkeypatch.setattr(leaving._log, "warning", lambda *_: gate.open())  # "finishing the save"
    with amonarch.local_mesh(n=1, device="cpu") as old:
        meshes.started(old)
        meshes.cell_ended({"set-up"}, {"mesh": old})
        amonarch.save(gate.hold(amonarch.distribute(torch.ones(2), old)), tmp_path / "saved")
        meshes.started(new := amonarch.Simulator(n=1).mesh)
        meshes.cell_ended({"set-up"}, {"mesh": new})
        assert meshes.open() == [new] and (tmp_path / "saved" / "manifest.json").exists()
