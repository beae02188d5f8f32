"""Output is never lost: a job is done only once its output is out."""

import os
import select
import signal
from unittest.mock import Mock

import psutil
import pytest

from mpqueue._cli.jobs import shell_work
from mpqueue._cli.jobs.ordering import PrintOrder
from mpqueue._cli.jobs.process import Completed
from mpqueue.durable.settings import QueueSettings
from tests.jobs import eventually

FIRST_WAITS = "echo >> started; until [ $0 != 0 -o -e go ]; do sleep 0.02; done; "


def start_on_a_full_pipe(mpq, *arguments, blocking=True):
    """Return the process and the pipe's other end, once the process can write no more."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, blocking)
    process = mpq.start(*arguments, stdout=write_fd)
    eventually(lambda: not select.select([], [write_fd], [], 0)[1])
    os.close(write_fd)
    return process, open(read_fd, "rb")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_runner_that_is_stopped_and_continued_on_a_full_pipe_loses_nothing(mpq, blocking):
    mpq.env["PYTHONUNBUFFERED"] = "1"
    mpq.push(500_000)
    for call in ("run --nowait head -c {} /dev/zero", "show --json 500000"):
        process, pipe = start_on_a_full_pipe(mpq, *call.split(), blocking=blocking)
        with pipe:
            process.send_signal(signal.SIGSTOP)
            eventually(lambda pid=process.pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            process.send_signal(signal.SIGCONT)
            out = pipe.read()
        assert (out.count(b"\0") + out.count(b"\\u0000"), process.wait(20)) == (500_000, 0)


def test_a_stalled_reader_does_not_hold_up_a_stop_and_the_job_goes_back(mpq):
    mpq.push(500_000)
    runner, pipe = start_on_a_full_pipe(mpq, "run", "--grace=0", "head", "-c", "{}", "/dev/zero")
    with pipe:
        runner.terminate()
        assert runner.wait(20) == 143
    assert mpq.listed() == ["todo 500000"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_job_whose_output_cannot_be_written_is_not_done(mpq):
    mpq.push("a", "b")
    assert "No space left" in mpq.bash("mpqueue run --nowait echo > /dev/full", code=1).stderr
    assert mpq.listed() == ["todo a", "todo b"]


def test_output_that_waits_for_its_turn_survives_a_kill(each_store, tmp_path):
    mpq = each_store
    mpq.push(*range(5))
    call = "run", "--nowait", "-k", "-j2", "sh", "-c", FIRST_WAITS + "echo $0"
    runner = mpq.start(*call)
    eventually(lambda: (tmp_path / "started").exists() and (tmp_path / "started").stat().st_size == 5)
    assert mpq.listed("done") == []
    runner.kill()
    assert runner.communicate(timeout=20)[0] == ""
    (tmp_path / "go").touch()
    assert mpq(*call).stdout.split() == list("01234")


def test_output_waits_for_its_turn_on_disk(mpq, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    mpq.env["TMPDIR"] = str(spool)
    script = FIRST_WAITS + "yes $0 | head -c 900000"
    runner = mpq.start("map", "-k", "-j2", "sh", "-c", script, ":::", *map(str, range(10)))
    eventually(lambda: sum(path.stat().st_size == 900_000 for path in spool.glob("*/*-1-0")) >= 5)
    (tmp_path / "go").touch()
    assert runner.communicate(timeout=20)[0] == "".join(f"{n}\n" * 450_000 for n in range(10))


def test_a_stop_prints_and_records_what_was_waiting_for_its_turn(mpq, tmp_path):
    mpq.push(*range(3))
    script = FIRST_WAITS + "[ $0 = 2 ] && echo >> last && exec sleep 600; echo $0"
    runner = mpq.start("run", "-k", "-j2", "--grace=0", "sh", "-c", script)
    eventually((tmp_path / "last").exists)
    runner.terminate()
    assert runner.communicate(timeout=20)[0] == "1\n"
    assert mpq.listed() == ["todo 0", "done 1", "todo 2"]


def test_output_does_not_wait_for_a_retry_that_was_removed(mpq):
    mpq.push("false", "pwd")
    runner = mpq.start("run", "-k", "--retries=1", "--backoff=500", "{}")
    eventually(lambda: mpq.listed("retry"))
    mpq("kick", "false")
    assert runner.stdout.readline().startswith("/")


def test_no_job_starts_while_too_many_wait_but_the_first_ones_retry_does(mpq, tmp_path):
    script = "echo >> started; [ $0 != 0 -o $Qn = 2 ] && echo $0 $(wc -l < started)"
    call = "map", "-k", "-j2", "--retries=1", "--backoff=1", "sh", "-c", script, ":::", *map(str, range(200))
    done = mpq.patched("mpqueue._cli.jobs.shell_work._MOST_PLACES = 5", *call)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [int(number) for number, _ in lines] == list(range(200))
    assert int(lines[0][1]) < 100


def test_jobs_that_were_given_back_start_without_pauses_while_too_many_wait(monkeypatch):
    monkeypatch.setattr(shell_work, "_MOST_PLACES", 1)
    monkeypatch.setattr(shell_work, "_CHECK_INTERVAL", 1000)
    records = {job: Mock(id=job, state="todo") for job in "ab"}
    store, manner = Mock(get=lambda ids: records), shell_work.Manner(keep_order=True, stored=False)
    work = shell_work.ShellWork(Mock(), store, QueueSettings(), manner, Mock(status=None), None)
    for record in records.values():
        work.claimed(record)
        work.dropped(record)
    for record in records.values():
        work.surveyed(2)
        assert work.room == 1
        work.claimed(record)
        work.decided(record, "done", work.interpret(record, Completed(0, []), None))
        assert [released for released, _ in work.release()] == [record]


def test_a_job_that_is_given_back_keeps_its_place():
    order = PrintOrder()
    for job in "ab":
        order.reserve(job)
    order.suspend("a")
    order.add("b", "second")
    order.close("b")
    assert (order.pop(), order.awaited) == (None, "a")
    order.reserve("a")
    order.add("a", "first")
    order.close("a")
    assert (list(iter(order.pop, None)), len(order)) == (["first", "second"], 0)
