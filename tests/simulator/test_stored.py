"""What was pickled by any version opens in this one. `fixtures/write_pickles.py` wrote each set."""

import copy
import dataclasses
import io
import json
import pickle
import subprocess
import sys

import pytest
import torch
from support import ROOT

import amonarch
from amonarch import Hardware, OpWork, Workload

FORMATS = sorted((ROOT / "tests/fixtures").glob("pickles_v*"))
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def load(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def figures(report):
    ranks = [dataclasses.asdict(report.ranks[rank]) for rank in (0, 2, 16)]
    return json.loads(json.dumps([report.time, report.cohorts, ranks]))


def written(folder):
    return json.loads((folder / "figures.json").read_text())


@each_format
@pytest.mark.parametrize("name", ["workload", "used_workload"])
def test_a_stored_workload_gives_the_reports_that_it_gave(folder, name, tmp_path):
    workload, hardware = load(folder, name), load(folder, "hardware")
    assert (type(workload), type(hardware)) == (Workload, Hardware)
    assert pickle.loads(pickle.dumps(hardware)) == hardware != hardware.replace(memory=1)
    for each in (workload, pickle.loads(pickle.dumps(workload)), copy.deepcopy(workload)):
        assert figures(each.report("a100")) == written(folder)["a100"]
        assert figures(each.report(hardware)) == written(folder)["measured"]
    report = workload.report(Hardware.preset("h100").replace(devices_per_host=2))
    assert "<stdin>" in repr(report)
    report.save_trace(tmp_path / "trace.json")
    assert "Receive" in (tmp_path / "trace.json").read_text()
    # `Hardware.measure` times each op with these.
    assert "aten.tanh.default" in {op.name for op in workload._graph.calls}


@each_format
def test_a_stored_report_has_its_figures(folder):
    report, rank = load(folder, "report")
    assert figures(report) == written(folder)["a100"]
    assert rank == report.ranks[2] and report.hardware == Hardware.preset("a100")


def test_a_replays_parameter_is_where_old_workloads_look_for_it():
    assert pickle.loads(b"camonarch.protocol.commands\nParameter\n.")(3).position == 3


def test_an_old_pickle_opens_before_amonarch_is_imported():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).report('a100').time)"
    data = (FORMATS[0] / "used_workload.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert float(printed) == written(FORMATS[0])["a100"][0]


class OnlyPublicNames(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("amonarch"):
            assert module == "amonarch" and name in amonarch.__all__
        return super().find_class(module, name)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_what_is_stored_now_names_only_public_classes(protocol):
    workload, hardware = load(FORMATS[-1], "workload"), load(FORMATS[-1], "hardware")
    report = workload.report(hardware)
    kept = (workload, hardware, report, report.ranks, hardware.op_costs["aten.mm.default"])
    data = pickle.dumps(kept, protocol)
    assert b"amonarch." not in data
    again = OnlyPublicNames(io.BytesIO(data)).load()
    assert figures(again[0].report(again[1])) == figures(again[2]) == figures(report)
    assert again[1] == hardware and again[3] == list(report.ranks)
    op = OpWork("aten.mm.default", 1 << 20, 1 << 12, dtype=torch.float32)
    assert again[4](op) == kept[4](op)


def test_a_workload_of_a_later_format_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="format 99, from a later amonarch"):
        Workload.__new__(Workload).__setstate__({"format": 99})
