"""`run`, `one` and `work`."""

import json
import os
import signal
import sqlite3
import sys
import time
from contextlib import closing

import psutil
import pytest

import mpqueue
from tests.cli.shell import AMPLE, GATED
from tests.durable.servers import RedisServer
from tests.durable.support import on_each_store
from tests.jobs import eventually, notes
from tests.programs import is_gone

PATIENT = "mpqueue._engine.processes.watchdog._Order.__init__.__defaults__ = (30,)"
"""Keeps the pool from killing a worker that the machine holds up while it ends its job."""


def test_run_fail_show_retry_and_rm(each_store):
    mpq = each_store
    assert mpq("run", "--nowait", "true", code=55).stderr.endswith(" is empty\n")
    mpq.push(0, 3, 4, 5)
    done = mpq("run", "--nowait", "-j1", "sh", "-c", 'echo "out $0"; echo "err $0" >&2; exit $0', code=1)
    assert done.stdout == "out 0\nout 3\nout 4\nout 5\n"
    assert "err 3\nmpqueue: failed: 3: exit code 3\n" in done.stderr
    assert mpq.listed() == ["done 0", "fail 3", "fail 4", "fail 5"]
    shown = mpq("show", "3").stdout
    for part in ("attempts:  1\n", "exit code: 3\n", "ended:     20", "stdout:\nout 3\nstderr:\nerr 3\n"):
        assert part in shown

    mpq("rm", "fail", "5")
    mpq("retry")
    assert mpq.listed() == ["done 0", "todo 3", "fail 4"]
    mpq("retry", "--all")
    mpq("retry", "0")
    done = mpq("run", "--nowait", "-k", "sh", "-c", 'echo "$0 $Qn"')
    assert (done.stdout, done.stderr) == ("0 2\n3 2\n4 2\n", "")


def test_a_run_that_finds_no_job_says_what_the_store_holds(mpq):
    mpq.push("true", "false")
    mpq("run", "--nowait", "{}", code=1)
    [line] = mpq("run", "--nowait", "true", code=55).stderr.splitlines()
    assert "no job to run" in line and "1 done, 1 fail" in line and "retry --all" in line
    mpq("push", "--queue", "other", "a")
    assert "1 todo" in mpq.start("run", "--queue", "default", "true").stderr.readline()


def test_a_placeholder_refuses_a_job_of_several_arguments(mpq, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    mpq("push", "a.txt", "b.txt")
    mpq("push", "c.txt")
    done = mpq("run", "--nowait", "--retries=3", "cp", "{}", "{.}.bak", code=1)
    assert "push --each" in done.stderr
    assert [(job["state"], job["attempts"]) for job in mpq.jobs()] == [("fail", 1), ("done", 1)]
    assert [path.name for path in tmp_path.glob("*.bak")] == ["c.bak"]


def test_a_dry_run_prints_the_commands_and_changes_nothing(each_store, tmp_path):
    mpq = each_store
    mpq.push("a b.c", "held", "$(d)")
    mpq("hold", "held")
    mpq("push", "--queue", "other", "e", "f")
    before = mpq.jobs()
    done = mpq("run", "--dry-run", "--queue", "default", "touch", "{.}.o")
    assert (done.stdout, done.stderr) == ("touch 'a b.o'\ntouch '$(d).o'\n", "")
    assert "push --each" in mpq("run", "--dry-run", "touch", "{.}.o", code=1).stderr
    mpq("run", "--dry-run", "--queue", "none", "touch", code=55)
    assert mpq.jobs() == before and not list(tmp_path.glob("*.o"))


def test_one_runs_a_single_job_and_exits_with_its_code(mpq):
    mpq.push("exit 7", "kill -SEGV $$", "sleep 60", "true")
    for code in (7, 128 + signal.SIGSEGV, 124, 0, 55):
        mpq("one", "--nowait", "--timeout", "0.5" if code == 124 else "50", "sh", "-c", code=code)
    errors = ["exit code 7", "killed by SIGSEGV", "timed out after 0.5 s", None]
    assert [job["error"] for job in mpq.jobs()] == errors


@on_each_store
def test_a_job_gets_its_environment_and_may_push_more(each_store, location):
    each_store("push", "--data", "my data", "first")
    script = 'cd /; echo "$0|$Q|$Qn|$Qd|$(cat)"; yes | head -n 0; [ "$0" = second ] || mpqueue push second'
    done = each_store("run", "--nowait", "-k", "sh", "-c", script, stdin="not for jobs")
    assert (done.stdout, done.stderr) == (f"first|{location}|1|my data|\nsecond|{location}|1||\n", "")


def test_retries_keep_a_jobs_place_in_the_order_of_output(mpq):
    mpq.push("a", "b", "c")
    script = 'echo "$0$Qn"; [ "$0" != a ] || [ "$Qn" = 3 ]'
    done = mpq("run", "--nowait", "--keep-order", "--retries=2", "--backoff=0.05", "sh", "-c", script)
    assert done.stdout.split() == ["a1", "a2", "a3", "b1", "c1"]


def test_output_is_printed_whole_and_its_end_is_kept(mpq, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    mpq.env["TMPDIR"] = str(spool)
    mpq.push("a", "b")
    script = 'yes $0 | head -n 1000000; printf "\\033[2J\\377" >&2; echo last > /dev/stderr'
    done = mpq("run", "--nowait", "-j2", "sh", "-c", script)
    a, b = "a\n" * 10**6, "b\n" * 10**6
    assert done.stdout in (a + b, b + a)
    assert done.stderr == "\x1b[2J\udcfflast\n" * 2
    kept = json.loads(mpq("show", "--json", "a").stdout)["stdout"]
    assert kept == "[951,424 earlier bytes were not kept]\n" + a[: 1 << 20]
    assert mpq("show", "a").stdout.endswith("stderr:\n\\x1b[2J\\xfflast\n")
    assert not os.listdir(spool)


def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(mpq):
    mpq.push("a")
    script = (
        "trap '' TERM; sleep 60 & echo $!; setsid sleep 60 & echo $!; (sleep 60 & echo $!); echo $$; wait"
    )
    pids = mpq.patched(
        PATIENT, "run", "--nowait", f"--timeout={AMPLE}", "sh", "-c", script, code=1
    ).stdout.split()
    assert len(pids) == 4
    eventually(lambda: all(map(is_gone, pids)))


def test_a_timeout_ends_daemons_that_are_still_being_started(mpq, tmp_path):
    mpq.push("a")
    daemon = "(setsid env -i sleep 60 & echo $! >> pids)"
    script = f"{daemon}; sleep {AMPLE - 0.5}; while :; do {daemon}; sleep 0.005; done"
    mpq.patched(PATIENT, "run", "--nowait", f"--timeout={AMPLE}", "sh", "-c", script, code=1)
    pids = notes(tmp_path / "pids")
    assert pids
    eventually(lambda: all(map(is_gone, pids)))


def test_an_orphans_exit_code_is_not_taken_for_the_jobs(mpq):
    mpq.push("a")
    mpq("one", "--timeout", "60", "sh", "-c", "(sh -c 'sleep 0.05; exit 3' &); sleep 0.3; exit 7", code=7)


def test_a_killed_runner_leaves_no_spooled_output_behind(mpq, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    mpq.env["TMPDIR"] = str(spool)
    mpq.push("a")
    runner = mpq.start("run", "sh", "-c", "head -c 2000000 /dev/zero; sleep 60")
    eventually(lambda: list(spool.glob("*/*")))
    runner.kill()
    eventually(lambda: not os.listdir(spool))


def test_a_process_left_in_the_background_does_not_hold_the_job(mpq):
    mpq.push("a")
    assert mpq("run", "--nowait", "sh", "-c", "while echo >&2; do sleep 0.1; done & echo ok").stdout == "ok\n"


def test_a_command_that_cannot_start_is_one_error_and_fails_no_job(mpq, tmp_path):
    mpq.push(*range(10))
    (script := tmp_path / "script").write_text("#!/no/such/interpreter\n")
    script.chmod(0o755)
    for command in ("no-such-command", "./script"):
        [line] = mpq("run", command, code=2).stderr.splitlines()
        assert command in line
    assert {(job["state"], job["attempts"]) for job in mpq.jobs()} == {("todo", 0)}


def test_a_job_that_names_a_missing_program_fails_alone(mpq):
    mpq.push("no-such-command", "true")
    mpq("run", "--nowait", "{}", code=1)
    assert [job["exit_code"] for job in mpq.jobs()] == [127, 0]


def test_queues_are_chosen_and_weighted(mpq):
    for queue in "abc":
        mpq("push", "--queue", queue, "--from", "-", stdin="\n".join(queue + str(n) for n in range(4)))
    patient = (
        "mpqueue.durable.running.dispatcher.START_WITHIN = 100"  # A job that is given back has had its turn.
    )
    done = mpq.patched(patient, "run", "--nowait", "-j1", "--queue", "a=3", "--queue", "b", "echo")
    assert done.stdout.split() == ["a0", "a1", "b0", "a2", "a3", "b1", "b2", "b3"]
    assert mpq("run", "--nowait", "-k", "echo").stdout.split() == ["c0", "c1", "c2", "c3"]


def test_runs_and_pushes_share_a_store_and_each_job_runs_once(each_store, tmp_path):
    mpq = each_store
    runners = [mpq.start("--quiet", "run", "-j2", "sh", "-c", 'echo "$0" >> log') for _ in range(3)]
    mpq.bash("for n in 0 1 2; do seq $n 3 599 | mpqueue --quiet push --from - & done; wait")
    eventually(lambda: len(mpq.listed("done")) == 600)
    with mpqueue.JobQueue(mpq.env["MPQUEUE_STORE"]) as jobs:
        eventually(lambda: jobs.health().runners == 3)
    for runner in runners:
        runner.terminate()
    assert [(*runner.communicate(timeout=20), runner.returncode) for runner in runners] == [("", "", 0)] * 3
    assert sorted(map(int, notes(tmp_path / "log"))) == list(range(600))


def test_ctrl_c_gives_the_grace_and_a_second_one_puts_jobs_back(mpq, tmp_path):
    mpq.push("go", "never", "unstarted")
    runner = mpq.start("run", "--nowait", "-j2", *GATED)
    eventually(lambda: len(notes(tmp_path / "started")) == 2)
    os.killpg(runner.pid, signal.SIGINT)
    assert "waiting for 2 jobs" in runner.stderr.readline()
    (tmp_path / "go").touch()
    eventually(lambda: mpq.listed("done"))
    time.sleep(0.06)  # two signals within 50 ms count as one
    os.killpg(runner.pid, signal.SIGINT)
    assert runner.wait(20) == 130
    assert [(job["state"], job["attempts"]) for job in mpq.jobs()] == [("done", 1), ("todo", 0), ("todo", 0)]
    eventually(lambda: all(map(is_gone, notes(tmp_path / "started"))))


def test_a_killed_runners_job_ends_with_it_and_can_be_retried(each_store, tmp_path):
    mpq = each_store
    mpq.push("never")
    runner = mpq.start("run", *GATED)
    [pid] = eventually(lambda: notes(tmp_path / "started"))
    assert "running" in mpq("retry", "never", code=1).stderr
    mpq("run", "--nowait", "true", code=55)
    runner.kill()
    eventually(lambda: is_gone(pid))
    mpq("retry", "never")
    assert mpq.listed() == ["todo never"]


@pytest.mark.skipif(sys.platform != "linux", reason="the job's state is read from /proc")
def test_a_job_that_was_paused_past_its_lease_never_wakes_beside_the_next_attempt(tmp_path, mpq):
    script = "trap 'rm made; exit' TERM; echo $Qn > made; [ $Qn = 2 ] || { echo $PPID > started; sleep 600 & wait; }"
    call = "run", "--nowait", "-j1", "--lease=0.5", "sh", "-c", script
    with RedisServer(tmp_path) as server:  # a runner that is stopped within a write would hold up SQLite
        mpq.env["MPQUEUE_STORE"] = server.url
        mpq.push("a")
        paused = mpq.start(*call)
        [worker] = eventually(lambda: notes(tmp_path / "started"))
        paused.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(int(worker)).status() == psutil.STATUS_STOPPED)
        mpq(*call)
        paused.send_signal(signal.SIGCONT)
        assert "failed" not in paused.communicate(timeout=20)[1]
        assert (notes(tmp_path / "made"), mpq.listed()) == (["2"], ["done a"])


def test_under_a_lock_a_running_job_records_its_end_and_no_other_starts(each_store, tmp_path):
    mpq = each_store
    mpq.push("go", "started")
    runner = mpq.start("run", "--nowait", "-j1", *GATED)
    eventually(lambda: notes(tmp_path / "started"))
    mpq("lock", "backup")
    (tmp_path / "go").touch()
    assert runner.wait(20) == 69
    mpq("unlock", "backup")
    assert mpq.listed() == ["done go", "todo started"]


def test_a_store_can_be_removed_and_made_again_under_a_waiting_runner(mpq, tmp_path):
    mpq.push(*range(50))
    runner = mpq.start("run", "true")
    eventually(lambda: len(mpq.listed("done")) == 50)
    with closing(sqlite3.connect(tmp_path / "mpqueue.db")) as reader:  # slower to notice than any runner
        assert reader.execute("SELECT count(*) FROM jobs").fetchall() == [(50,)]
        (tmp_path / "mpqueue.db").unlink()
        mpq("push", "new")
        eventually(lambda: mpq.listed() == ["done new"])
    runner.terminate()
    assert (*runner.communicate(timeout=20), runner.returncode) == ("", "", 0)


def test_run_stops_quietly_when_its_reader_has_gone(mpq):
    mpq.push(*range(5000))
    done = mpq.bash("mpqueue run -k echo | head -n 1")
    assert (done.stdout, done.stderr) == ("0\n", "")
    assert {job["state"] for job in mpq.jobs()} == {"done", "todo"}


@pytest.mark.parametrize("flag", ["--verbose", "--debug"])
def test_the_log_shows_no_arguments(mpq, flag):
    mpq("push", "--data", "secret", "secret")
    log = mpq(flag, "run", "--nowait", "true").stderr
    assert "succeeded" in log and "secret" not in log


TASKS = """
import os, time, mpqueue
jobs = mpqueue.JobQueue("own.db")

@jobs.task
def invert(x):
    return 1 / x

def set_up(text):
    global greeting
    greeting = text

@jobs.task(retries=0)
def greet(megabytes):
    held = b"x" * (megabytes << 20)
    time.sleep(60 * bool(held))
    return greeting, os.environ["OMP_NUM_THREADS"]
"""


def test_work_runs_a_modules_tasks_beside_shell_jobs(each_store, tmp_path, location):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "mpqueue.yml").write_text(f"store: {location}\nretries: 1\nbackoff: 0\n")
    each_store("push", "shell")
    with mpqueue.JobQueue(tmp_path / "own.db") as own, mpqueue.JobQueue(location) as other:
        first, second = own.push("invert", 4), other.push("invert", 0)
        each_store("work", "--nowait", "tasks:jobs")
        assert (first.result(0), second.state) == (0.25, "todo")
        done = each_store("work", "-j", "1", "--nowait", "--config", "mpqueue.yml", "tasks:jobs")
        assert (second.state, second.attempts) == ("fail", 2)
    assert "ZeroDivisionError" in done.stderr
    assert "return 1 / x" in each_store("show", second.id).stdout
    assert each_store.listed("todo") == ["todo shell"]


def test_work_takes_the_settings_of_its_workers(mpq, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    settings = "--initializer tasks:set_up --initarg hello --max-memory 80M --threads-per-worker 3"
    with mpqueue.JobQueue(tmp_path / "own.db") as jobs:
        large, small = jobs.push("greet", 120), jobs.push("greet", 0)
        mpq("work", "--nowait", "-j1", "--start-method", "spawn", *settings.split(), "tasks:jobs")
        assert small.result(0) == ["hello", "3"]
        assert "max_memory" in large.error


def test_top_shows_a_running_tasks_name_and_arguments(mpq, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    with mpqueue.JobQueue(tmp_path / "own.db") as jobs:
        job = jobs.push("greet", megabytes=1)
        mpq.start("work", "-j1", "tasks:jobs")
        eventually(lambda: job.state == "running")
    assert "greet(megabytes=1)" in mpq("--store", "own.db", "top").stdout


def test_work_names_an_unknown_key_of_its_config(mpq, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "mpqueue.yml").write_text("retrys: 1")
    [line] = mpq("work", "--config", "mpqueue.yml", "tasks:jobs", code=2).stderr.splitlines()
    assert "'retrys'" in line
