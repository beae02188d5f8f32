"""Short forms of the long runs."""

import pytest

from tests import chaos, soak
from tests.programs import EXHAUSTIVE, on_both_platforms


@on_both_platforms
def test_random_kills_cost_one_job_each_at_most(platform):
    kills, pause = (150, 0.008) if platform.fork else (25, 0.1)
    kills //= 1 if EXHAUSTIVE else 4
    total, crashed = chaos.run(kills, seed=1, context=platform.context, pause=pause, listen=not platform.fork)
    assert total > crashed >= EXHAUSTIVE * platform.fork  # a few kills may all find their workers idle


@pytest.mark.timeout(method="thread")  # The run has SIGALRM.
# An interrupt can land in a finaliser, or within `socketpair`, whose sockets the collector then closes.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_kills_interrupts_and_shutdown_meet_restarts():
    counts = chaos.run_restarts(200 if EXHAUSTIVE else 60, seed=1)
    assert counts["right"] and counts["failed"] + counts["interrupted"] and counts["restarts"], counts


def test_memory_and_descriptors_stay_flat():
    assert len(soak.run(300_000 if EXHAUSTIVE else 100_000)) == 2
