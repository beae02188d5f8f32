"""In a frozen application, `sys.executable` is the application itself."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

import mpqueue
from mpqueue._worker.pyinstaller import hook_folders
from tests.programs import EXHAUSTIVE, ROOT


def test_without_the_hook_a_fresh_pool_refuses_to_start_the_application_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with (
        mpqueue.Pool(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(RuntimeError, match=r"its mp_context is 'spawn'.* frozen"),
    ):
        pool.start()


@pytest.mark.skipif(not EXHAUSTIVE, reason="a build takes a long time")
@pytest.mark.parametrize("form", ["--onedir", "--onefile"])
def test_pools_work_under_pyinstaller(tmp_path, form):
    pytest.importorskip("PyInstaller")
    script = Path(__file__).with_name("frozen_app.py")
    options = [form, "--paths", ROOT, "--additional-hooks-dir", *hook_folders()]
    options += [f"--exclude-module={name}" for name in ("numpy", "torch", "pyarrow", "rich", "redis")]
    subprocess.run([sys.executable, "-m", "PyInstaller", *options, script], cwd=tmp_path, check=True)
    [application] = filter(Path.is_file, (tmp_path / "dist").rglob("frozen_app"))
    done = subprocess.run([application], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("started\n" + "[10, 11, 12] WorkerCrashed\n" * 2, "")
