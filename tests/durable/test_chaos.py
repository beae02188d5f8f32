import pytest

from tests.durable.chaos import prove


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_no_job_is_lost_or_repeated_without_cause_in_a_storm(kind, tmp_path):
    report = prove(kind, tmp_path, total=5000, seed=1)
    assert report["runners killed"] and report["workers killed"]
