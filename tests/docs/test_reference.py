"""The reference page has every public name, with the parameters that it really takes."""

import contextlib
import inspect
import io
import re

import pytest
import torch
from support import ROOT

import amonarch
from amonarch import cli, testing

PAGE = (ROOT / "docs/reference.md").read_text()
PUBLIC = {name: getattr(home, name) for home in (amonarch, testing) for name in home.__all__}


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text))))


def members_of(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("amonarch")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(kind, torch.Tensor):
        names -= set(dir(torch.Tensor))
    return {name for name in names if not name.startswith("_")}


def test_every_name_and_member_is_there():
    missing = PUBLIC.keys() - words_in_code(PAGE)
    sections = [words_in_code(section) for section in PAGE.split("\n## ")]
    for name, kind in PUBLIC.items():
        if isinstance(kind, type):
            nearby = set().union(*(words for words in sections if name in words))
            missing |= {f"{name}.{member}" for member in members_of(kind) - nearby}
    assert not missing


def test_each_functions_parameters_are_the_real_ones():
    documented = dict(re.findall(r"(?:^\| |has )`(\w+)\((.*?)\)`", PAGE, re.MULTILINE))
    shared_options = inspect.signature(amonarch.local_mesh).parameters.keys()
    assert shared_options - {"sizes"} <= words_in_code(PAGE)
    for name, function in PUBLIC.items():
        if inspect.isfunction(function) and name in documented:
            real = inspect.signature(function).parameters
            listed = set(re.findall(r"(?:^|, )\**(\w+)", documented[name]))
            named = {n for n, p in real.items() if p.kind not in (p.POSITIONAL_ONLY, p.VAR_KEYWORD)}
            assert named - shared_options <= listed <= real.keys(), name


def usage_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    return output.getvalue()


def test_every_command_is_there_with_its_flags():
    documented = dict(re.findall(r"^\| `amonarch (\w+)(.*?)`", PAGE, re.MULTILINE))
    assert set(documented) == set(re.findall(r"^ {4}(\w+)", usage_of(), re.MULTILINE))
    for command, flags in documented.items():
        real = re.findall(r"--[\w-]+", usage_of(command).partition("\n\n")[0])
        assert re.findall(r"--[\w-]+", flags) == real, command
