"""mpqueue as users get it: installed outside the checkout. Its dependencies are linked in, not downloaded."""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.programs import EXHAUSTIVE

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd, exit_code=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


def link_requirements(package, site, extra=""):
    """Make what the package says it needs, and nothing else, importable from `site`."""
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            needed = distribution(requirement.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(needed.locate_file(top))
            link_requirements(needed, site)


@pytest.fixture
def install(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "mpqueue", source / "mpqueue")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)

    def from_origin(origin, extra=""):
        if origin == "git":
            git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
            for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
                run(*git, *step, cwd=source)
            wanted = f"mpqueue @ git+{source.as_uri()}"
        else:
            wanted = source
        run(*PIP, "wheel", *OFFLINE, wanted, cwd=tmp_path)
        shutil.rmtree(source)

        venv.create(tmp_path / "venv", symlinks=True)
        python = tmp_path / "venv/bin/python"
        run(*PIP, "--python", python, "install", *OFFLINE, *tmp_path.glob("*.whl"), cwd=tmp_path)
        [site] = tmp_path.glob("venv/lib/*/site-packages")
        assert (site / "mpqueue/py.typed").exists()
        link_requirements(Distribution.at(*site.glob("mpqueue-*.dist-info")), site, extra)
        return python.parent

    return from_origin


@pytest.mark.parametrize("origin", ["wheel", "git"] if EXHAUSTIVE else ["git"])
def test_an_install_runs_the_thumbnails_and_the_bench(install, origin, tmp_path):
    commands = install(origin, "examples")
    shutil.copy(CHECKOUT / "examples/thumbnails.py", tmp_path)
    run(commands / "python", "thumbnails.py", cwd=tmp_path)
    assert (tmp_path / "thumbnails/astronaut.png.jpg").exists()
    done = run(commands / "mpqueue", "bench", "--quick", "--json", "--only", "script", cwd=tmp_path)
    [row] = json.loads(done.stdout)["rows"]
    assert set(row["values"]) == {"mpqueue", "ProcessPoolExecutor"}


def test_with_no_extras_what_is_missing_is_named(install, tmp_path):
    commands = install("wheel")
    bench = ["-m", "mpqueue", "bench", "--quick", "--only", "frames,photos,map"]
    shown = run(commands / "python", *bench, cwd=tmp_path).stdout
    assert "skipped: needs NumPy" in shown
    assert "skipped: needs Pillow and scikit-image" in shown
    assert "left out: loky, joblib, pebble, mpire" in shown
    assert "multiprocessing.Pool" in shown  # the map's row needs no extra

    programs = {
        "joblib": "import mpqueue.integrations.joblib",
        "dask": "import mpqueue.integrations.dask",
        "redis": "import mpqueue; mpqueue.JobQueue('redis://127.0.0.1:1')",
    }
    for extra, program in programs.items():
        error = run(commands / "python", "-c", program, cwd=tmp_path, exit_code=1).stderr.splitlines()[-1]
        assert "pip install" in error
        assert f".[{extra}]" in error
