"""Runners as programs of their own, which are killed, frozen and signalled."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from mpqueue.durable import Lease
from mpqueue.durable.liveness import LAPSE_GRACE, About, Peers
from tests.durable.support import on_each_store
from tests.jobs import eventually, notes
from tests.programs import EXHAUSTIVE, is_gone

RUNNER = """
import json, os, signal, sys, time
import mpqueue

settings = json.loads(sys.argv[2])
until_empty = settings.pop("until_empty", False)
jobs = mpqueue.JobQueue(sys.argv[1], retries=0, **settings)
runner = os.getpid()

@jobs.task
def gated(gate):
    with open("log", "a") as log:
        print(runner, os.getpid(), file=log)
    while not os.path.exists(gate.format(runner=runner)):
        time.sleep(0.01)
    return runner

@jobs.task
def kills_runner():
    os.kill(runner, signal.SIGKILL)
    time.sleep(60)

jobs.register("sleep", time.sleep)
jobs.run(2, until_empty=until_empty)
"""


@pytest.fixture
def start(spawn, location):
    return lambda **settings: spawn(
        sys.executable, "-W", "error", "-c", RUNNER, location, json.dumps(settings)
    )


@pytest.fixture
def starts(tmp_path):
    """Waits for that many starts of `gated`, and gives the runner and worker of each."""

    def wait(n):
        eventually(lambda: len(notes(tmp_path / "log")) >= n)
        return [tuple(map(int, line.split())) for line in notes(tmp_path / "log")]

    return wait


@on_each_store
def test_a_killed_runners_job_runs_again_without_waiting_for_the_lease(jobs, start, starts, tmp_path):
    job, first = jobs.push("gated", "go"), start(lease=3600)
    [(_, worker)] = starts(1)
    first.kill()  # not reaped: a zombie is dead too
    second = start(until_empty=True)
    starts(2)
    assert is_gone(worker)
    (tmp_path / "go").touch()
    assert (second.wait(20), job.result(0), job.attempts) == (0, second.pid, 2)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["a reused PID", "another machine"])
def test_a_live_pid_does_not_keep_a_dead_runners_job(jobs, start, elsewhere):
    job, here, lease = jobs.push("sleep", 0), About.of_this_process([]), 0.6 if elsewhere else 3600
    about = here._replace(machine="other") if elsewhere else here._replace(processes=[(os.getpid(), "1")])
    began = time.monotonic()
    jobs._store.renew("dead", str(about), lease)
    jobs._store.claim("dead", "default", ["sleep"], 1, 0)
    assert (start(until_empty=True).wait(20), job.state) == (0, "done")
    assert not elsewhere or time.monotonic() - began > lease


def test_only_the_job_that_kills_runners_reaches_the_limit(jobs, start):
    jobs.push_many("sleep", [(0,)] * 100 + [(0.3,)])
    guilty = jobs.push("kills_runner")
    jobs.push_many("sleep", [(0,)] * 100)
    assert [start(until_empty=True).wait(20) for _ in range(4)] == [-signal.SIGKILL] * 3 + [0]
    assert (list(jobs.list("fail")), jobs.stats().done) == ([guilty], 201)
    assert "runner died 3 times" in guilty.error


def test_a_job_that_outlasts_its_lease_stays_with_its_live_runner(jobs, start, starts, tmp_path):
    lease = 4  # A runner that the machine held up for longer would rightly lose its job.
    job, first = jobs.push("gated", "go"), start(lease=lease)
    starts(1)
    start(lease=lease)
    assert start(lease=lease, until_empty=True).wait(20) == 0
    taken = jobs._store.get([job.id])[job.id].started
    eventually(lambda: time.time() > taken + lease + LAPSE_GRACE + 1)  # the second runner has had its chance
    (tmp_path / "go").touch()
    assert (job.result(20), len(starts(1))) == (first.pid, 1)


@pytest.mark.parametrize(("outage", "grace"), [(0.1, LAPSE_GRACE), (12, 12), (1000, 30)])
def test_after_an_outage_other_runners_get_time_to_reconnect(outage, grace):
    peers, other = Peers("me", 30), Lease("other", str(About("far", "far", [])), 1, False)
    assert peers.dead([other], 100) == []
    lapsed = [other._replace(lapsed=True)]
    moments = (100 + outage + later for later in (0, grace - 0.01, grace + 0.01))
    assert [peers.dead(lapsed, moment) for moment in moments] == [[], [], lapsed]


def freeze(process, store):
    """Stop the process at a moment when it is not inside a write, which on SQLite would hold up everyone."""
    while True:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        try:
            return store.tick()
        except Exception:
            process.send_signal(signal.SIGCONT)


def test_a_runner_that_wakes_past_its_lease_stops_its_jobs_and_overwrites_nothing(
    jobs, start, starts, tmp_path, monkeypatch
):
    monkeypatch.setattr("mpqueue.durable.sqlite_file.BUSY_TIMEOUT", 0.2)
    ends, lingers = jobs.push("gated", "ends"), jobs.push("gated", "go{runner}")
    frozen = start(lease=0.3)
    starts(2)
    freeze(frozen, jobs._store)
    (tmp_path / "ends").touch()
    second = start(until_empty=True)
    (tmp_path / f"go{second.pid}").touch()
    assert second.wait(20) == 0
    frozen.send_signal(signal.SIGCONT)
    both_at_once = jobs.push_many("gated", [("never",)] * 2)
    assert [runner for runner, _ in starts(6)[4:]] == [frozen.pid] * len(both_at_once)
    assert (ends.result(0), lingers.result(0)) == (second.pid, second.pid)


@pytest.mark.parametrize(("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_a_signal_gives_the_grace_and_a_second_one_skips_it(jobs, start, starts, tmp_path, number, send):
    ends, *_ = jobs.push_many("gated", [("go",), ("never",), ("go",)])
    runner = start()
    starts(2)
    send(runner.pid, number)
    time.sleep(0.2)  # A runner that gave no grace would end the jobs meanwhile.
    (tmp_path / "go").touch()
    assert (ends.result(20), runner.poll()) == (runner.pid, None)
    time.sleep(0.06)  # The runner has handled the first signal by now, and two within 50 ms count as one.
    send(runner.pid, number)
    assert runner.wait(20) == 0
    assert [(job.state, job.attempts) for job in jobs.list()] == [("done", 1), ("todo", 0), ("todo", 0)]


def test_long_jobs_spread_over_all_runners(jobs, start, starts):
    runners = [start().pid for _ in range(3)]
    eventually(lambda: jobs.health().runners == 3)
    jobs.push_many("sleep", [(0,)] * 3000)
    jobs.push_many("gated", [("never",)] * 6)
    assert sorted(runner for runner, _ in starts(6)) == sorted(runners * 2)


BACKGROUND = """
import sys, time
import mpqueue

jobs = mpqueue.JobQueue(sys.argv[1], grace=0.2, retries=0)
jobs.register("sleep", time.sleep).push(60)
jobs.start(1)
while not jobs.stats().running:
    time.sleep(0.01)
time.sleep(0.1)
"""


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt"])
def test_the_end_of_a_program_stops_its_background_runner(jobs, spawn, location, ending):
    program = spawn(
        sys.executable, "-W", "error", "-c", BACKGROUND + ending, location, stderr=subprocess.PIPE
    )
    assert program.communicate(timeout=20)[1].count(b"Traceback") == bool(ending)
    assert [(job.state, job.attempts) for job in jobs.list()] == [("todo", 0)]
    assert not jobs._store.leases()


def test_a_killed_program_leaves_no_memory_store_behind(spawn, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    script = "import mpqueue; jobs = mpqueue.JobQueue(':memory:'); jobs.start(1); print(flush=True); input()"
    program = spawn(sys.executable, "-c", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    program.stdout.readline()
    assert list(temporary.glob("*/memory.db"))
    os.killpg(program.pid, signal.SIGKILL)
    eventually(lambda: not os.listdir(temporary))


def test_a_scratch_folder_is_removed_although_a_file_appears_during_the_first_try(
    spawn, tmp_path, monkeypatch
):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    (tmp_path / "rm").write_text('#!/bin/sh\nmkdir "$0.tried" && exit 1\nexec /bin/rm "$@"\n')
    (tmp_path / "rm").chmod(0o755)
    script = (
        "import os, mpqueue; os.defpath = f'{os.getcwd()}:{os.defpath}'; "
        "jobs = mpqueue.JobQueue(':memory:'); os.kill(os.getpid(), 9)"
    )
    assert spawn(sys.executable, "-c", script).wait(20) == -signal.SIGKILL
    eventually(lambda: (tmp_path / "rm.tried").exists() and not os.listdir(temporary))


TASKS = """
import sys
import mpqueue

jobs = mpqueue.JobQueue(sys.argv[1])

@jobs.task
def leaf(path):
    return path

@jobs.task
def branch(path):
    if len(path) < 2:
        branch.push(path + "a")
        jobs.push("branch", path + "b")
    else:
        leaf.push(path)
        mpqueue.push("leaf", path.upper())
"""
FAN_OUT = """
from mpqueue._engine.processes import launch
launch.CAN_FORK = sys.argv[2] == "fork"
mpqueue.set_default(jobs)
branch.push("")
jobs.start(2)
import time
while jobs.stats().done < 15 and not jobs.stats().retry:
    time.sleep(0.01)
print(*sorted(job.error or job.result() for job in jobs.list() if job.name == "leaf" or job.error))
"""


@pytest.mark.parametrize("template", ["fork", "fresh"])
@pytest.mark.parametrize("home", ["script", "module"])
@pytest.mark.parametrize("store", ["jobs.db", ":memory:"] if EXHAUSTIVE else [":memory:"])
def test_tasks_push_further_jobs_from_workers(tmp_path, monkeypatch, template, home, store):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "tasks.py").write_text(TASKS.replace("sys.argv[1]", repr(store)))
    script = (TASKS if home == "script" else "from tasks import *") + FAN_OUT
    command = [sys.executable, "-W", "error", "-c", script, store, template]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("AA AB BA BB aa ab ba bb\n", "")
    # A shell removes those of a process that was killed.
    eventually(lambda: not list(tmp_path.glob("mpqueue-*")))


@pytest.mark.parametrize("template", ["fork", "fresh"])
@on_each_store
def test_tasks_push_further_jobs_to_each_store(tmp_path, template, location):
    command = [sys.executable, "-W", "error", "-c", TASKS + FAN_OUT, location, template]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert (done.stdout, done.stderr) == ("AA AB BA BB aa ab ba bb\n", "")
