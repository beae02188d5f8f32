import collections
import signal
import sys
import time

import psutil
import pytest

import mpqueue
from tests.jobs import eventually, notes
from tests.programs import is_gone


@pytest.fixture
def runs(tmp_path):
    return lambda: collections.Counter(notes(tmp_path / "log"))


@pytest.fixture
def invert(jobs, tmp_path):
    @jobs.task(retries=0)
    def invert(x):
        with open(tmp_path / "log", "a") as log:
            print(x, file=log)
        return None if (tmp_path / "cure").exists() else 1 / x

    return invert


def test_a_second_run_takes_the_earlier_results_and_says_so(invert, runs, caplog):
    assert list(invert.map([1, 2, 1])) == [1, 0.5, 1]
    assert not caplog.text
    assert list(invert.map(iter([4, 2, 1]))) == [0.25, 0.5, 1]
    assert "2 of 3 results" in caplog.text
    assert runs() == {"1": 1, "2": 1, "4": 1}
    assert list(invert.map([1, 2], fresh=True)) == [1, 0.5]
    assert runs() == {"1": 2, "2": 2, "4": 1}


def test_a_failed_item_is_named_and_runs_again_next_time(invert, runs, tmp_path):
    results = invert.map([1, 0], max_workers=1)
    assert next(results) == 1
    with pytest.raises(mpqueue.JobFailed, match=r"item 1, 0: .*ZeroDivisionError"):
        next(results)
    failure, result = invert.map([0, 1], errors="return")
    assert (failure.index, failure.item, type(failure.error), result) == (0, 0, mpqueue.JobFailed, 1)
    (tmp_path / "cure").touch()
    assert (list(invert.map([0, 1])), runs()) == ([None, 1], {"0": 3, "1": 1})


def test_items_of_several_iterables_and_reordered_dicts(memory, capsys):
    assert list(memory.register("pow", pow).map([2, 3, 4], [5, 2], progress=True)) == [32, 9]
    assert "2/2" in capsys.readouterr().err
    assert list(memory.register("len", len).map([{"a": 1, "b": 2}, {"b": 2, "a": 1}])) == [2, 2]
    assert (memory.stats().done, list(memory.register("abs", abs).map([]))) == (3, [])


def test_a_bad_item_stores_nothing(memory):
    with pytest.raises(TypeError, match="in item 2 is of type bytes"):
        memory.register("len", len).map(["a", "b", b"c"])
    assert not list(memory.list())


def test_leaving_the_loop_keeps_the_rest_for_later_and_runs_no_other_task(memory):
    other = memory.register("abs", abs).push(1)
    for _ in memory.register("sleep", time.sleep).map([0.05 + n / 1e6 for n in range(100)], max_workers=1):
        break
    stats = memory.stats()
    assert (stats.running, memory.health().runners, other.state) == (0, 0, "todo")
    assert stats.todo > 50


def test_a_map_uses_the_runner_that_is_running_and_does_not_outwait_it(memory):
    sleep = memory.register("sleep", time.sleep)
    memory.start(1)
    results = sleep.map([0, 60])
    assert (next(results), memory.health().runners) == (None, 1)
    memory.stop(0)
    with pytest.raises(mpqueue.JobKilled, match="item 1"):
        next(results)


BATCH = """
import os, sys, time
import mpqueue

@mpqueue.JobQueue(sys.argv[1]).task
def square(n):
    with open("log", "a") as log:
        print(n, file=log)
    while n >= 50 and not os.path.exists("go"):
        time.sleep(0.01)
    return n * n

assert list(square.map(range(100), max_workers=2)) == [n * n for n in range(100)]
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_batch_that_is_ended_halfway_does_only_what_is_left(jobs, spawn, location, runs, tmp_path, number):
    first = spawn(sys.executable, "-c", BATCH, location)
    eventually(lambda: jobs.stats().done == 50 and len(runs()) == 52)
    family = psutil.Process(first.pid).children(recursive=True)
    first.send_signal(number)
    assert first.wait(20) == -number
    eventually(lambda: all(is_gone(each.pid) for each in family))
    (tmp_path / "go").touch()
    assert spawn(sys.executable, "-W", "error", "-c", BATCH, location).wait(20) == 0
    assert runs() == {str(n): 1 + (n in (50, 51)) for n in range(100)}


def test_items_left_in_a_queue_that_is_no_longer_served_are_run(make_queue):
    make_queue(queues={"old": 1}).register("abs", abs).map([-1, -2])
    jobs = make_queue()
    assert list(jobs.register("abs", abs).map([-1, -2])) == [1, 2]
    assert [job.queue for job in jobs.list()] == ["default"] * 2


def test_leaving_the_loop_puts_running_items_back(jobs, tmp_path):
    @jobs.task
    def nap(seconds):
        (tmp_path / str(seconds)).touch()
        time.sleep(seconds)

    for _ in nap.map([0, 10], max_workers=2):
        eventually((tmp_path / "10").exists)
        break
    assert [(job.state, job.attempts) for job in jobs.list()] == [("done", 1), ("todo", 0)]
