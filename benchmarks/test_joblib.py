"""mpqueue's joblib backend beside loky. Here the subject `joblib` is joblib on loky."""

import pytest

from benchmarks import joblib_workloads as workloads
from benchmarks.targets import LEVEL, Target
from mpqueue._cli.bench.rows import BenchRow
from mpqueue._cli.bench.subjects import Joblib

pytestmark = pytest.mark.timeout(0)  # each trial has a limit of its own


def calls(name, title, workload, *needs):
    return Target(
        BenchRow(name, f"joblib: {title}", "calls/s", workload, (Joblib,), needs=("joblib", *needs)), LEVEL
    )


TARGETS = [
    calls("empty", "empty calls", workloads.empty_calls),
    calls("1ms", "1 ms calls", workloads.millisecond_calls),
    calls("new-arrays", "an 8 MB array for each call", workloads.new_arrays, "numpy"),
    calls("one-array", "one 80 MB array for all calls", workloads.one_array, "numpy"),
    calls("grid-search", "GridSearchCV", workloads.grid_search, "sklearn"),
]


def test_row(target, subject, hold_to_target):
    hold_to_target(target, subject)
