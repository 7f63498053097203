"""The reference and the chart are what their sources give now. `make docs` rewrites both."""

import inspect
import re

import chart
import pytest
import reference


def test_every_public_name_is_in_one_section():
    listed = [name for _, names in reference.SECTIONS.values() for name in names.split()]
    assert sorted(listed) == sorted(reference.PUBLIC), "add it to docs/site/reference.py"


def test_the_page_is_up_to_date():
    page = reference.for_the_repository()
    assert reference.PAGE.read_text() == page, "run python docs/site/reference.py"


def test_a_docstring_that_lists_parameters_lists_real_ones():
    checked = []
    for name in reference.PUBLIC:
        value = reference.value_of(name)
        if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(value) or "", re.M):
            checked += (listed := re.findall(r"^ {4}\**(\w+):", section[1], re.M))
            assert set(listed) <= inspect.signature(value).parameters.keys(), name
    assert "lost_after" in checked


def test_the_chart_is_up_to_date():
    rows = list(chart.results(chart.PAGE.read_text()))
    assert chart.CHART.read_text() == chart.draw(rows), "run python docs/site/chart.py"


def test_the_chart_reads_what_the_benchmarks_print(monkeypatch, capsys):
    monkeypatch.syspath_prepend(chart.PAGE.parents[1] / "tests/benchmarks")
    import harness

    figures = {"ours": {"us": 3.0}, "theirs": {"us": 12000.0}, "missing": None}
    monkeypatch.setattr(harness, "run_contender", figures.get)
    peers = [("theirs", "DDP"), ("missing", "Monarch"), ("ours", "1 worker")]
    targets = [harness.Target("`<a>`", ("ours", "us"), (n, "us"), 1, "µs", p) for n, p in peers]
    harness.compare(targets, rounds=1)
    rows = list(chart.results(capsys.readouterr().out))
    assert rows == [("<a>", "DDP", pytest.approx(1 / 4000))]
    assert "&lt;a&gt;" in chart.draw(rows)
