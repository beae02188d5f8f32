"""Short forms of the long runs."""

import pytest

from tests import chaos, soak
from tests.programs import EXHAUSTIVE, forked_only, on_both_platforms


@on_both_platforms
def test_random_kills_cost_one_job_each_at_most(platform):
    kills, pause = (150, 0.008) if platform.fork else (25, 0.1)
    kills //= 1 if EXHAUSTIVE else 4
    total, crashed = chaos.run(kills, seed=1, context=platform.context, pause=pause, listen=not platform.fork)
    assert total > crashed >= EXHAUSTIVE * platform.fork  # a few kills may all find their workers idle


@forked_only
@pytest.mark.parametrize("seed", range(1, 5 if EXHAUSTIVE else 2))
def test_kills_interrupts_and_shutdown_meet_restarts(programs, seed):
    """In an interpreter of its own, since the run takes SIGALRM, and forks of a large process would make it slow."""
    source = f"""
        from tests import chaos
        counts = chaos.run_restarts(60, seed={seed})
        assert counts["right"] and counts["failed"] + counts["interrupted"] and counts["restarts"], counts
    """
    programs.run(source, noisy=True)  # Interrupted jobs fail with nobody looking, which is logged.


def test_memory_and_descriptors_stay_flat():
    assert len(soak.run(300_000 if EXHAUSTIVE else 100_000)) == 2
