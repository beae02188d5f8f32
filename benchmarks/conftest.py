"""Puts samples that were taken in clean processes into pytest-benchmark's tables."""

import pytest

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


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one short sample of each, as in mpqueue bench")


def pytest_collection_modifyitems(items):
    for item in items:
        if "tabulate" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=CLOCK))
            item.add_marker(pytest.mark.timeout(0))  # each trial has a limit of its own


@pytest.fixture(scope="session")
def effort(request):
    return QUICK if request.config.getoption("--quick") else FULL


@pytest.fixture
def tabulate(benchmark):
    def record(group, samples):
        benchmark.group = group
        benchmark.extra_info["values"] = [sample.value for sample in samples]
        remaining = iter(samples)
        benchmark.pedantic(lambda: CLOCK.advance(next(remaining)), rounds=len(samples))

    return record
