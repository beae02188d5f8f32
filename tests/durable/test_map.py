import collections
import json
import runpy
import signal
import sys
import time

import numpy
import psutil
import pytest

import mpqueue
from mpqueue.durable import LOCK
from mpqueue.durable.task_map import item_id
from tests.jobs import eventually, note, notes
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


def test_items_of_several_iterables_and_reordered_dicts(memory, capsys, caplog):
    assert list(memory.register("pow", pow).map([2, 3, 4], [5, 2], progress=True)) == [32, 9]
    assert "2/2" in capsys.readouterr().err
    keys, items = memory.register("keys", list), [{"a": 1, "b": 2}, {"b": 2, "a": 1}]
    assert list(keys.map(items * 2)) == [["a", "b"], ["b", "a"]] * 2
    assert (memory.stats().done, list(memory.register("abs", abs).map([]))) == (4, [])
    assert list(keys.map(items[1:])) == [["b", "a"]]
    assert "discarding 1 result, because a dict in the item has another order" in caplog.text


def test_a_bad_item_stores_nothing(memory):
    with pytest.raises(TypeError, match="in item 2 is of type bytes"):
        memory.register("len", len).map(["a", "b", b"c"])
    assert not list(memory.list())


def test_leaving_the_loop_keeps_the_rest_for_later_and_runs_no_other_task(memory):
    other = memory.register("abs", abs).push(1)
    for _ in memory.register("sleep", time.sleep).map([0, *range(600, 699)], max_workers=1):
        break
    stats = memory.stats()
    assert (stats.running, memory.health().runners, other.state) == (0, 0, "todo")
    assert stats.todo == 1 + 99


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

    for _ in nap.map([0, 600], max_workers=2):
        eventually((tmp_path / "600").exists)
        break
    assert [(job.state, job.attempts) for job in jobs.list()] == [("done", 1), ("todo", 0)]


def test_results_of_other_code_are_announced_and_done_again(jobs, caplog):
    def scaled(factor):
        return jobs.register("scale", lambda x: x * factor)

    assert list(scaled(2).map([1, 2])) == [2, 4]
    assert list(scaled(3).map([1])) == [3]
    assert "scale.map: discarding 1 result, because the function has changed" in caplog.text
    assert list(scaled(3).map([1, 2])) == [3, 6]
    assert [(job.args, job.kwargs, job.result()) for job in jobs.list()] == [([1], {}, 3), ([2], {}, 6)]
    assert list(scaled(4).map([1], version="a")) == [4]
    assert list(scaled(5).map([1, 2], version="a")) == [4, 10]
    assert list(scaled(5).map([1, 2], version="b")) == [5, 10]


def test_an_item_runs_again_when_its_file_has_changed_since_the_jobs_end(jobs, tmp_path, caplog):
    @jobs.task
    def append(item):
        note(item["files"][0], "edited")
        return len(notes(item["files"][0]))

    items = [{"files": [tmp_path / name]} for name in "ab"]
    assert [list(append.map(items)) for _ in range(2)] == [[1, 1], [1, 1]]
    note(tmp_path / "b", "by hand")
    assert list(append.map(items)) == [1, 3]
    assert "discarding 1 result, because a file that the item names has changed" in caplog.text
    assert [job.result() for job in jobs.list()] == [1, 3]


def test_a_result_whose_code_was_not_recorded_stays_readable_until_a_map_replaces_it(jobs, caplog):
    task = jobs.register("abs", abs)
    old = task.options(id=item_id("abs", "[[-1],{}]")).push(-1)
    jobs.run(1, until_empty=True)
    assert (old.result(), list(task.map([-1])), jobs.stats().done) == (1, [1], 1)
    assert "not recorded" in caplog.text


def test_the_bar_counts_items_that_end_behind_a_stuck_one(memory, gate, monkeypatch):
    counts = []

    def advance(_, n, failed=0, reused=0):
        counts.append(n)
        if sum(counts) == 99:
            gate.open()

    monkeypatch.setattr("mpqueue._pool.progress.Progress.advance", advance)
    task = memory.task(name="wait", time_limit=30, retries=0)(lambda n: n or gate(n))
    assert list(task.map([*range(99), 5], progress=True, max_workers=2)) == [*range(99), 5]
    assert sum(counts) == 100


RATE = 1


def scaled(n):
    return n * RATE


@pytest.mark.parametrize("runner", ["own", "earlier", "later"])
def test_a_map_uses_the_program_as_it_is_at_the_call(jobs, monkeypatch, runner):
    task = jobs.task(scaled)
    if runner == "earlier":
        jobs.start(1)
    maps = []
    for rate in 2, 3:
        monkeypatch.setitem(globals(), "RATE", rate)
        maps.append(task.map(range(rate * 10, rate * 10 + 5), max_workers=1))
    monkeypatch.setitem(globals(), "RATE", 10)
    if runner == "later":
        jobs.start(1)
    assert [list(each) for each in maps] == [[40, 42, 44, 46, 48], [90, 93, 96, 99, 102]]
    assert list(task.map([20])) == [200]


def test_a_job_that_another_map_has_left_is_not_stored_as_made_by_that_maps_code(jobs, monkeypatch):
    task = jobs.task(scaled)
    task.map([1])
    monkeypatch.setitem(globals(), "RATE", 2)
    assert list(task.map([5], max_workers=1)) == [10]
    monkeypatch.setitem(globals(), "RATE", 1)
    assert list(task.map([1])) == [1]


def test_an_output_that_is_gone_is_made_again(jobs, tmp_path, caplog):
    @jobs.task
    def write(name):
        note(tmp_path / "log", name)
        note(tmp_path / name, "whole")
        return tmp_path / name, tmp_path / "log"

    list(write.map("ab"))
    (tmp_path / "a").unlink()
    for counts, expected in (False, "ab"), (True, "aab"), (True, "aab"):
        list(write.map("ab", outputs_count=counts))
        assert sorted(notes(tmp_path / "log")) == list(expected)
    assert "discarding 1 result, because an output file is gone" in caplog.text


def test_results_are_out_of_date_once_their_memmap_has_been_made_anew(jobs, tmp_path, caplog):
    for mode in "w+", "r+", "w+":
        out = numpy.memmap(tmp_path / "out", "i4", mode, shape=2)
        list(jobs.register("put", lambda n: out.put(n, 7)).map(range(2), version=1))  # noqa: B023
        assert out.tolist() == [7, 7]
    out = None  # The queue outlives the test, and must not keep the file open.
    assert caplog.text.count("2 of 2 results come from") == caplog.text.count("because the memmap") == 1


def test_all_workers_of_a_runner_write_one_trace(memory, tmp_path):
    memory.start(1, trace=tmp_path / "trace.json")
    for version in range(3):
        list(memory.register("abs", abs).map([1, 2], version=version))
    memory.stop()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["ph"] == "X" for each in events) == 6


def test_results_of_a_runner_with_an_older_file_are_announced_and_not_reused(make_queue, tmp_path, caplog):
    def task_that_adds(number, jobs):
        (tmp_path / "tasks.py").write_text(f"def add(n):\n    return n + {number}\n")
        return jobs.task(runpy.run_path(str(tmp_path / "tasks.py"))["add"])

    task_that_adds(1, runner := make_queue())
    for number in 1, 2:
        task = task_that_adds(number, make_queue())
        results = task.map([10])
        runner.run(1, until_empty=True)
        assert (list(results), list(task.map([10]))) == ([11], [10 + number])
    assert caplog.text.count("another version of the task's file") == caplog.text.count("1 of 1 results") == 1


def test_a_job_that_a_map_has_left_to_newer_workers_is_not_stored_as_made_by_its_code(jobs, monkeypatch):
    task = jobs.task(scaled)
    jobs.start(1)
    jobs._store.swap(LOCK, None, b"so that nothing is claimed yet")
    task.map([1])
    monkeypatch.setitem(globals(), "RATE", 2)
    results = task.map([5])
    jobs._store.swap(LOCK, jobs._store.value(LOCK), None)
    assert (list(results), jobs.stats().done) == ([10], 2)
    monkeypatch.setitem(globals(), "RATE", 1)
    assert list(task.map([1])) == [1]


def test_an_output_that_a_run_with_another_setting_has_replaced_is_made_again(jobs, tmp_path):
    @jobs.task
    def shrink(photo, quality):
        (tmp_path / "small").write_text(str(quality))
        return tmp_path / "small"

    note(tmp_path / "photo", "new")
    for quality in 80, 900, 80:
        list(shrink.map([tmp_path / "photo"], [quality], max_workers=1))
        assert (tmp_path / "small").read_text() == str(quality)
    note(tmp_path / "photo", "edited")
    for _ in range(2):
        (tmp_path / "small").write_text("damaged")
        list(shrink.map([tmp_path / "photo"], [80], max_workers=1))
        assert (tmp_path / "small").read_text() == "80"
