"""Batches of photos, from making the pool to closing it."""

import statistics

import pytest

from benchmarks.targets import LEVEL, Target
from mpqueue._cli.bench.rows import REAL_JOBS, TUNED

pytestmark = pytest.mark.timeout(0)  # each trial has a limit of its own

TARGETS = [*(Target(row, LEVEL) for row in REAL_JOBS), Target(TUNED)]


@pytest.fixture
def comparisons(measure):
    measured = [measure(row) for row in REAL_JOBS]
    for each in measured:
        if each.skipped:
            pytest.skip(each.skipped)
    return measured


def test_row(target, subject, hold_to_target):
    hold_to_target(target, subject)


def test_the_geometric_mean_is_a_fifth_ahead(comparisons):
    assert statistics.geometric_mean(each.ratio for each in comparisons) >= 1.2


def test_the_peak_memory_stays_close_to_the_peers(comparisons):
    assert not {each.row.name: each.memory_ratio for each in comparisons if each.memory_ratio > 1.3}
