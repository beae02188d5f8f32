"""Short forms of the long runs."""

from tests import chaos, soak


def test_random_kills_cost_one_job_each_at_most(platform):
    kills, pause = (150, 0.008) if platform.fork else (25, 0.1)
    total, crashed = chaos.run(kills, seed=1, context=platform.context, pause=pause)
    assert total > crashed > 0


def test_memory_and_descriptors_stay_flat():
    assert len(soak.run(300_000)) == 2
