import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.durable.support import cached_bytecode  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start_example(tmp_path):
    """Starts an example in an empty folder, in a process group of its own, as a shell would."""
    started = []

    def start(name, *arguments, **options):
        command = [sys.executable, "-W", "error", EXAMPLES / name, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def patched(tmp_path):
    """Makes a script that runs an example after some patches, by which a test decides when its jobs end."""

    def make(name, patches):
        run = f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')\n"
        (script := tmp_path / f"patched_{name}").write_text(f"{textwrap.dedent(patches).rstrip()}\n{run}")
        return script

    return make


@pytest.fixture
def overrunning(patched):
    """Makes an example's job on "endless.jpg" seem to have run for 1000 s. A short limit could hit the other jobs."""
    patches = """
        import mpqueue
        from PIL import Image

        def open_late(path, open=Image.open):
            if mpqueue.current_job() and str(path).endswith("endless.jpg"):
                mpqueue._worker.context.state.ring.row.started -= 1000 * 10**9
            return open(path)

        Image.open = open_late
    """
    return lambda name: patched(name, patches)


@pytest.fixture
def run_example(start_example):
    def run(name, *arguments):
        process = start_example(name, *arguments)
        output, errors = process.communicate(timeout=500)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    return run
