"""Installs amonarch as users do, in new environments outside the checkout: `make test-install`.

The wheel is built from the working tree, by way of an sdist. The git URL gives the last commit.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest
from manual import snippets
from support import ROOT

pytestmark = pytest.mark.timeout(1800)


def run(directory, *command):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(home, *requirements):
    options = ["--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    run(home, "env/bin/pip", "install", *options, *requirements)


@pytest.fixture
def home(tmp_path):
    """A folder with an empty environment, which is too large to leave behind."""
    run(tmp_path, sys.executable, "-m", "venv", "env")
    yield tmp_path
    shutil.rmtree(tmp_path / "env")


def check_commands(home):
    report = run(home, "env/bin/amonarch", "doctor")
    assert f"in {home}/env/" in report and re.search(r"cpu collective +ok", report)
    output = run(home, "env/bin/amonarch", "demo", "--steps", "100")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 1.5 and "A sample:" in output
    print(report, output)


def test_from_a_wheel(home):
    run(home, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    install(home, *home.glob("dist/*.whl"))
    check_commands(home)  # before the tools below bring packages that could hide a missing one
    install(home, "mypy", "pytest")
    shutil.copy(ROOT / "tests/helpers/typed_program.py", home)
    run(home, "env/bin/mypy", "--strict", "typed_program.py")
    (home / "test_mine.py").write_text(*snippets("installing"))
    run(home, "env/bin/pytest", "test_mine.py")


def test_from_a_git_url(home):
    commit = run(ROOT, "git", "rev-parse", "HEAD").strip()
    install(home, f"git+{ROOT.as_uri()}@{commit}")
    check_commands(home)
