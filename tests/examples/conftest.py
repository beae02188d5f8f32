import subprocess
import sys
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
def run_example(start_example):
    def run(name, *arguments):
        process = start_example(name, *arguments)
        output, errors = process.communicate(timeout=100)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    return run
