"""Puts samples that were taken in clean processes into pytest-benchmark's tables."""

import functools
import math

import pytest

from mpqueue._cli.bench.comparison import compare
from mpqueue._cli.bench.subjects import Mpqueue
from mpqueue._cli.bench.timing import FULL, QUICK


class Clock:
    """Advances by the time that a sample took for one job, so that starting its process is not counted."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, sample):
        self.now += sample.seconds


CLOCK = Clock()
compare_once = functools.cache(compare)  # a row's subjects are measured together, in turn


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one short sample of each, as in mpqueue bench")


def pytest_generate_tests(metafunc):
    """A test that takes `target` and `subject` runs for each in its module's `TARGETS`."""
    if "subject" in metafunc.fixturenames:
        cases = [
            pytest.param(
                target,
                subject,
                id=f"{target.row.name}-{subject.name}",
                marks=pytest.mark.benchmark(timer=CLOCK),
            )
            for target in metafunc.module.TARGETS
            for subject in target.row.subjects
            if subject.installed()
        ]
        metafunc.parametrize(("target", "subject"), cases)


@pytest.fixture
def measure(request):
    return lambda row: compare_once(row, QUICK if request.config.getoption("--quick") else FULL)


@pytest.fixture
def hold_to_target(benchmark, measure):
    """Tabulates a subject's time for one job; for mpqueue, fails if the row misses its target."""

    def hold(target, subject):
        row = target.row
        comparison = measure(row)
        if comparison.skipped:
            pytest.skip(comparison.skipped)
        assert subject.name not in comparison.errors, comparison.errors[subject.name]
        if subject.name not in comparison.values:
            pytest.skip("no job was sped up: the machine has no second core to spare")
        samples = [each for each in comparison.samples[subject.name] if not math.isnan(each.value)]
        benchmark.group = row.title
        benchmark.extra_info[row.unit] = comparison.values[subject.name]
        benchmark.pedantic(lambda: CLOCK.advance(samples.pop()), rounds=len(samples))
        if subject is Mpqueue:
            assert not target.is_missed(comparison), (
                f"{comparison.values} {row.unit}: a ratio of {comparison.ratio}, not {target.ratio}"
            )

    return hold
