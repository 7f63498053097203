"""`amonarch doctor`, on a sound installation and on broken ones."""

import os
import re

import pytest
import torch
from support import ROOT, run_script

from amonarch import cli

DOCTOR = """
import sys
from amonarch import cli
{}
code = cli.main(["doctor", *{}])
assert "pytest" not in sys.modules
sys.exit(code)
"""


def doctor(directory, *flags, before=""):
    source = DOCTOR.format(before, flags)
    path = os.pathsep.join([str(directory), str(ROOT)])
    return run_script(directory, source, env={"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""})


def in_workers(directory, source):
    """Makes each Python that is started with -P, as workers are, run `source` first."""
    (directory / "sitecustomize.py").write_text(f"import sys\nif sys.flags.safe_path:\n {source}")


def test_it_reports_versions_and_passes(tmp_path):
    result = doctor(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(rf"torch +{re.escape(torch.__version__)}\n", result.stdout)
    assert re.search(r"gpu +none .*\ncpu collective +ok: 2 workers", result.stdout)


def test_workers_that_cannot_start_fail_it_with_their_error(tmp_path):
    in_workers(tmp_path, "sys.modules['pynng'] = None")
    result = doctor(tmp_path)
    assert result.returncode == 1
    assert re.search(r"FAILED.*import of pynng halted.*\nremedy", result.stdout, re.DOTALL)


def test_workers_that_hang_fail_it(tmp_path):
    in_workers(tmp_path, "import signal; signal.pause()")
    result = doctor(tmp_path, "--timeout", "0.5")
    assert result.returncode == 1 and "FAILED" in result.stdout and "--timeout" in result.stdout


def test_a_driver_that_hangs_with_pythons_lock_ends_it(tmp_path):
    hang = "import ctypes, torch; torch.cuda.device_count = ctypes.PyDLL(None).pause"
    result = doctor(tmp_path, "--timeout", "0.1", before=f"{hang}; cli.doctor._GRACE = 2")
    assert result.returncode == 1 and "Timeout" in result.stderr and "_gpus" in result.stderr


@pytest.mark.parametrize("timeout", ["0", "nan", "soon"])
def test_a_bad_timeout_is_refused(timeout, capsys):
    with pytest.raises(SystemExit):
        cli.main(["doctor", "--timeout", timeout])
    assert "positive number of seconds" in capsys.readouterr().err
