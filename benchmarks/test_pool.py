"""The rows of `mpqueue bench`. Each is a table of times for one job, and fails if it misses its target."""

import functools

import pytest

from mpqueue._cli.bench.comparison import compare
from mpqueue._cli.bench.rows import ROWS
from mpqueue._cli.bench.subjects import Mpqueue

compare_once = functools.cache(compare)  # a row's subjects are measured together, in turn

CASES = [
    pytest.param(row, subject, id=f"{row.name}-{subject.name}")
    for row in ROWS
    for subject in row.subjects
    if subject.installed()
]


@pytest.mark.parametrize(("row", "subject"), CASES)
def test_row(row, subject, effort, tabulate):
    comparison = compare_once(row, effort)
    if comparison.skipped:
        pytest.skip(comparison.skipped)
    assert subject.name not in comparison.errors, comparison.errors[subject.name]
    if subject.name not in comparison.values:
        pytest.skip("no job was sped up: the machine has no second core to spare")
    tabulate(row.title, comparison.samples[subject.name])
    if subject is Mpqueue:
        assert comparison.met is not False, f"{comparison.values} {row.unit}: a ratio of {comparison.ratio}"
