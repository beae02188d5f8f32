"""Kernels and Pythons that lack something."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import ROOT

PROGRAM = Path(__file__).with_name("host_program.py")


def test_under_gvisor(tmp_path):
    sandbox = ["runsc", f"--root={tmp_path}", "--network=none", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], capture_output=True).returncode:
        pytest.skip("needs gVisor's runsc, and the right to run it")
    done = subprocess.run([*sandbox, sys.executable, PROGRAM], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "all held\n", "")


def test_on_the_portable_paths(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "portable"), "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, PROGRAM], capture_output=True, text=True, env=environment, timeout=100
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "all held\n", "")
    assert not os.listdir(tmp_path)


def test_share_needs_no_name_for_the_locks_of_open_files(programs):
    programs.run("""
        import fcntl
        for name in "F_OFD_SETLK", "F_OFD_GETLK":
            vars(fcntl).pop(name, None)
        with Pool(1) as pool:
            assert pool.submit(sum, pool.share([1, 2])).result() == 3
        assert mpqueue._channel.files.has_leases()
    """)
