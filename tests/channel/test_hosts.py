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
    done = subprocess.run([*sandbox, sys.executable, PROGRAM], capture_output=True, text=True, timeout=500)
    assert (done.returncode, done.stdout, done.stderr) == (0, "all held\n", "")


LIKE_LAMBDA = """
set -e
mount -t tmpfs none "$TMPDIR"
for name in null zero random urandom; do touch "$TMPDIR/$name"; mount --bind "/dev/$name" "$TMPDIR/$name"; done
mount --no-mtab --move "$TMPDIR" /dev
mount --bind "$TMPDIR" "$TMPDIR"
mount -o remount,bind,ro /dev
mount -o remount,bind,ro /
cd /
exec "$@"
"""


def test_among_the_mounts_of_aws_lambda(tmp_path):
    def run(*command):
        sandbox = ["unshare", "--map-root-user", "--mount", "sh", "-c", LIKE_LAMBDA, "sh"]
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run([*sandbox, *command], capture_output=True, text=True, env=environment)

    if not shutil.which("unshare") or run("true").returncode:
        pytest.skip("needs unshare, and the right to make a mount namespace")
    done = run(sys.executable, PROGRAM.with_name("lambda_program.py"))
    assert not done.stderr, done.stderr
    assert (done.returncode, done.stdout) == (0, "all held\n")


def test_on_the_portable_paths(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "portable"), "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, PROGRAM], capture_output=True, text=True, env=environment, timeout=500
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
