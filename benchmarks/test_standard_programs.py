"""A program for the standard pool gives the same output on ours, and takes no longer. It needs the `programs` extra."""

import subprocess
import sys

import pytest

from benchmarks import standard_programs
from benchmarks.ratios import medians, report, seconds  # noqa: F401


@pytest.mark.timeout(0)
@pytest.mark.parametrize("program", standard_programs.PROGRAMS)
def test_program(program, tmp_path, report):  # noqa: F811
    pytest.importorskip("scipy" if program == "differential_evolution" else program)
    outputs = set()

    def run(pool):
        command = [sys.executable, standard_programs.__file__, program, pool]
        outputs.add(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout)

    standard, ours = medians(3, lambda: seconds(run, "standard"), lambda: seconds(run, "mpqueue"))
    report(f"{ours:.2f} s against {standard:.2f} s: {ours / standard:.2f} times")
    assert len(outputs) == 1 and outputs != {""}
    assert ours <= 1.15 * standard
