"""mpqueue as users get it: installed outside the checkout. Its dependencies are linked in, not downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.programs import EXHAUSTIVE

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
COMPILES = not sysconfig.get_config_var("Py_GIL_DISABLED")


def run(*command, cwd, exit_code=0, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MPQUEUE_COMPILED")
    }
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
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
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        CHECKOUT / "mpqueue", source / "mpqueue", ignore=shutil.ignore_patterns("*.so", "*.so.txt")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    return source


@pytest.fixture
def install(source, tmp_path):
    def from_origin(origin, extra="", **variables):
        if origin == "git":
            git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
            for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
                run(*git, *step, cwd=source)
            wanted = f"mpqueue @ git+{source.as_uri()}"
        else:
            wanted = source
        run(*PIP, "wheel", *OFFLINE, wanted, cwd=tmp_path, **variables)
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
def test_an_install_is_compiled_until_a_source_is_edited_and_runs_the_examples(install, origin, tmp_path):
    commands = install(origin, "examples")
    shutil.copy(CHECKOUT / "examples/thumbnails.py", tmp_path)
    run(commands / "python", "thumbnails.py", cwd=tmp_path)
    assert (tmp_path / "thumbnails/astronaut.png.jpg").exists()
    done = run(commands / "mpqueue", "bench", "--quick", "--json", "--only", "script", cwd=tmp_path)
    [row] = json.loads(done.stdout)["rows"]
    assert set(row["values"]) == {"mpqueue", "ProcessPoolExecutor"}

    def form(**variables):
        return (
            run(commands / "mpqueue", "--version", cwd=tmp_path, **variables)
            .stdout.strip()
            .partition(" (")[2][:-1]
        )

    assert form() == json.loads(done.stdout)["form"] == ("compiled" if COMPILES else "pure Python")
    assert form(MPQUEUE_COMPILED="0") == "pure Python"
    show = "import mpqueue._engine.job as job; print(job.__file__.endswith('.so'), job.TICK)"
    assert run(commands / "python", "-c", show, cwd=tmp_path).stdout == f"{COMPILES} 0.05\n"
    [edited] = tmp_path.glob("venv/lib/*/site-packages/mpqueue/_engine/job.py")
    edited.write_text(edited.read_text() + "TICK = 7\n")
    assert run(commands / "python", "-c", show, cwd=tmp_path).stdout == "False 7\n"
    assert form() == "pure Python"


def test_an_editable_install_compiles_only_if_asked_and_keeps_no_old_module(source, tmp_path):
    def compiled(**variables):
        where = "--prefix", tmp_path / "venv", "--ignore-installed"
        run(*PIP, "install", *OFFLINE, *where, "-e", source, cwd=tmp_path, **variables)
        return [file.name.partition(".")[0] for file in tmp_path.rglob("*.so")]

    venv.create(tmp_path / "venv", symlinks=True)
    assert not compiled() and list(tmp_path.glob("venv/lib/*/site-packages/*mpqueue.pth"))

    for declaration in list(source.rglob("*.pxd")):
        if declaration.stem != "spin":  # one small file is enough
            declaration.unlink()
    if COMPILES:
        (old := source / f"mpqueue/_compiled/_engine/job{EXTENSION_SUFFIXES[0]}").parent.mkdir(exist_ok=True)
        old.touch()
    assert compiled(MPQUEUE_COMPILED="1") == ["spin"] * COMPILES


def test_with_no_compiler_it_works_and_with_no_extras_what_is_missing_is_named(install, tmp_path):
    commands = install("wheel", CC="no-such-compiler")
    bench = ["-m", "mpqueue", "bench", "--quick", "--only", "frames,pillow-2,map"]
    shown = run(commands / "python", *bench, cwd=tmp_path).stdout
    assert "mpqueue pure Python" in " ".join(shown.split())
    assert "skipped: needs NumPy" in shown
    assert "skipped: needs Pillow and NumPy" in shown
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
