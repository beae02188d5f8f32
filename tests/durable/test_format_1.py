"""Stores that the first release wrote read whole and run on. `format_1/fill.py` says how each job came about."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import mpqueue
from tests.durable.format_1.dump import load
from tests.durable.format_1.tasks import COMMAND, open_queue
from tests.durable.support import on_each_store
from tests.jobs import eventually

pytestmark = on_each_store

DUMPS = Path(__file__).parent / "format_1"
ODD_CALL = [["é\udcff\n", 2**70, 0.1, None], {"key": {"a": [True]}}]
DIVISION = "ZeroDivisionError: division by zero"
JOBS = [  # name, arguments, queue, state, attempts, a part of the error
    ("echo", ["kept"], "default", "done", 1, None),
    ("echo", ["expires"], "default", "done", 1, None),
    ("echo", ODD_CALL[0], "high", "done", 1, None),
    ("invert", [0], "default", "fail", 2, DIVISION),
    ("kills_worker", [], "default", "fail", 2, "SIGKILL"),
    ("square", [2], "default", "done", 1, None),
    ("square", [3], "default", "done", 1, None),
    ("invert", [0], "default", "fail", 2, DIVISION),
    ("$", ["two words", "\udcff"], "default", "done", 1, None),
    ("$", ["fails"], "default", "fail", 1, "exit code 3"),
    ("kills_runner", [], "default", "fail", 3, "its runner died 3 times"),
    ("flaky", [], "default", "retry", 1, "OSError: not yet"),
    ("stalls", [], "high", "running", 1, None),
    ("$", ["flaky"], "default", "retry", 1, "exit code 1"),
    ("$", ["stalls"], "default", "running", 1, None),
    ("echo", [1], "high", "todo", 0, None),
    ("echo", [2], "default", "todo", 0, None),
    ("echo", [3], "default", "todo", 0, None),
    ("echo", [4], "default", "todo", 0, None),
    ("echo", [5], "default", "todo", 0, None),
    ("square", [4], "default", "todo", 0, None),
    ("$", ["waits"], "nächtlich:1", "todo", 0, None),
    ("$", ["held"], "default", "hold", 0, "not today"),
]


@pytest.fixture
def shell(location):
    """Loads the old store, which is locked, and unlocks it. Gives a function that runs a shell command on it."""

    def run(*words, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "mpqueue", "--store", location, *words], capture_output=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout

    load(DUMPS, location)
    run("unlock", "upgrading")
    return run


@pytest.fixture
def old(shell, location):
    jobs, tasks = open_queue(location, backoff=0)
    with jobs:
        yield jobs, tasks


def test_every_job_result_and_value_reads_as_it_was_written(old, shell):
    jobs, _ = old
    for job, (*fields, error) in zip(jobs.list(), JOBS, strict=True):
        assert [job.name, job.args, job.queue, job.state, job.attempts] == fields
        assert error in job.error if error else job.error is None
        assert job in jobs.list(job.state)
    states = Counter(state for _, _, _, state, *_ in JOBS)
    assert jobs.stats()._asdict() == {**states, "queues": {"high": 1, "default": 7, "nächtlich:1": 1}}
    assert jobs.health() == (True, None, 0)

    assert jobs.get("done: é").kwargs == ODD_CALL[1]
    assert [job.result(0) for job in jobs.list("done")] == [
        [["kept"], {}],
        [["expires"], {}],
        ODD_CALL,
        4,
        9,
        {"exit_code": 0, "stdout": "two words|\udcff|extra|", "stderr": ""},
    ]
    with pytest.raises(mpqueue.JobFailed, match=DIVISION) as caught:
        jobs.get("raised").result(0)
    assert "return 1 / x" in str(caught.value.__cause__)

    assert len(shell("list").splitlines()) == len(JOBS)
    assert b"no good" in shell("show", "fails")
    assert shell("get", "key") == b"value \xff\n"


def test_its_tasks_run_on(old):
    def unended():
        return [job.id for job in jobs.list() if job.name != "$" and job.state not in ("done", "fail")]

    jobs, _ = old
    new = jobs.push("echo", "new")
    jobs.retry("raised")
    jobs.start(2)
    eventually(lambda: unended() == ["far"])
    assert (new.result(0), jobs.retry("far").result(20)) == ([["new"], {}], [[5], {}])
    assert [jobs.get(each).result(0) for each in ("retrying", "orphan")] == ["recovered", "resumed"]
    assert [jobs.get(each).attempts for each in ("retrying", "orphan", "raised", "deadly")] == [2, 2, 4, 3]
    echoed = [job.result(0)[0] for job in jobs.list("done") if job.name == "echo" and job.attempts == 1]
    assert echoed == [["kept"], ODD_CALL[0], [1], [2], [3], [4], [5], ["new"]]  # one has expired
    assert [job.result(0) for job in jobs.list() if job.name == "square"] == [4, 9, 16]


def test_its_maps_can_be_run_again(old):
    _, tasks = old
    assert list(tasks["square"].map([2, 3, 4, 5], max_workers=1)) == [4, 9, 16, 25]
    failure, half = tasks["invert"].map([0, 2], errors="return", max_workers=1)
    assert (DIVISION in str(failure.error), half) == (True, 0.5)


def test_its_shell_jobs_run_on(shell):
    shell("push", "two words", b"\xff", status=1)  # a duplicate
    shell("make", "held")
    printed = shell("run", "--nowait", *COMMAND)
    assert sorted(printed.split(b"||")) == [b"", b"flaky", b"held", b"stalls", b"waits"]
