import pytest

from tests.durable.chaos import prove
from tests.programs import EXHAUSTIVE


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_no_job_is_lost_or_repeated_without_cause_in_a_storm(kind, tmp_path):
    report = prove(kind, tmp_path, total=5000 if EXHAUSTIVE else 500, seed=1, outages=EXHAUSTIVE)
    assert report["runners killed"] and report["workers killed"]
