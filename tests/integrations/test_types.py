import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")
WRONG = {
    number for number, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith("# wrong")
}


@pytest.fixture
def check(tmp_path):
    def run(*command):
        shutil.copy(PROGRAM, tmp_path)
        command = [sys.executable, "-m", *command, PROGRAM.name]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=590).stdout

    return run


def test_mypy_infers_results_and_rejects_wrong_arguments(check):
    report = check("mypy", "--strict")
    assert {int(line) for line in re.findall(r"typed_program.py:(\d+): error", report)} == WRONG, report


def test_pyright_infers_results_and_rejects_wrong_arguments(check):
    # With --outputjson, its launcher does not look online for a newer version.
    report = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))
    errors = {each["range"]["start"]["line"] + 1: each["message"] for each in report["generalDiagnostics"]}
    assert set(errors) == WRONG, {line: errors.get(line, "accepted") for line in set(errors) ^ WRONG}
