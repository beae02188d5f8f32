import contextlib
import multiprocessing
import os
import resource
import sqlite3
import threading
import time

import pytest

import mpqueue
from mpqueue.durable import NewJob, Outcome, sqlite_file
from mpqueue.durable.sqlite import SQLiteStore

FORK = multiprocessing.get_context("fork")


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def make_newer(path):
    mpqueue.JobQueue(path).close()
    execute(path, "PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("my notes\n" * 500), "is not an mpqueue store"),
        (lambda path: path.write_text("short"), "is not an mpqueue store"),
        (lambda path: path.write_text("x"), "is not an mpqueue store"),
        (lambda path: execute(path, "CREATE TABLE jobs (x)"), "is not an mpqueue store"),
        (make_newer, "has format 3, and this mpqueue reads format 2"),
    ],
)
def test_a_file_that_is_not_ours_to_write_is_refused_and_unharmed(tmp_path, make, message):
    make(path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(mpqueue.StoreError, match=message):
        mpqueue.JobQueue(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_folder_and_a_missing_folder_are_named(tmp_path):
    with pytest.raises(mpqueue.StoreError, match="not an mpqueue store"):
        mpqueue.JobQueue(tmp_path)
    with pytest.raises(mpqueue.StoreError, match=r"no folder .*nowhere"):
        mpqueue.JobQueue(tmp_path / "nowhere" / "jobs.db")


def test_a_full_disk_gives_an_error_and_loses_no_job(tmp_path):
    pushed, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    with mpqueue.JobQueue(path := tmp_path / "jobs.db") as jobs:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        try:
            with pytest.raises(mpqueue.StoreError, match="full"):
                while True:
                    pushed.append(jobs.push("t", "x" * 5000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        pushed.append(jobs.push("t"))
        assert list(jobs.list()) == pushed
    assert execute(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_push_is_synced_also_after_a_runners_write(tmp_path):
    store = SQLiteStore(tmp_path / "jobs.db")
    for jobs in ([NewJob("a", "t", "q", "")], [NewJob(each, "t", "q", "") for each in "bc"]):
        store.renew("r", "", 1)
        store.push(jobs)
        assert store._file.run(lambda db: db.execute("PRAGMA synchronous").fetchone()) == (2,)


def test_processes_that_make_and_fill_a_store_at_once_all_succeed(tmp_path):
    def push():
        time.sleep(max(0, together - time.monotonic()))
        with mpqueue.JobQueue(tmp_path / "jobs.db") as jobs:
            for n in range(100):
                jobs.push("t", n)

    together = time.monotonic() + 0.2
    pushers = [FORK.Process(target=push) for _ in range(8)]
    for step in (FORK.Process.start, FORK.Process.join):
        list(map(step, pushers))
    assert [pusher.exitcode for pusher in pushers] == [0] * 8
    with mpqueue.JobQueue(tmp_path / "jobs.db") as jobs:
        assert jobs.stats().todo == len(list(jobs.list())) == 800


def test_a_forked_child_inherits_no_connection(tmp_path):
    def look():
        held = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        assert not [path for path in held if "jobs.db" in path]

    with mpqueue.JobQueue(tmp_path / "jobs.db") as jobs:
        jobs.push("t")
        (child := FORK.Process(target=look)).start()
        child.join()
        assert (child.exitcode, jobs.stats().todo) == (0, 1)


def test_a_push_waits_for_another_writer_but_not_for_ever(tmp_path, monkeypatch):
    with (
        mpqueue.JobQueue(path := tmp_path / "jobs.db") as jobs,
        contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch, pytest.raises(mpqueue.StoreError, match="another process"):
            patch.setattr(sqlite_file, "BUSY_TIMEOUT", 0.05)
            jobs.push("t")
        (release := threading.Timer(0.1, other.rollback)).start()
        assert jobs.push("t").state == "todo"
        release.join()


def test_the_log_reaches_the_file_only_while_no_one_else_can_write(tmp_path):
    """A commit beside a checkpoint can be lost before SQLite 3.51.3."""

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            try:
                other.execute("BEGIN IMMEDIATE").execute("ROLLBACK")
                tries.append("got in")
            except sqlite3.OperationalError as error:
                tries.append(str(error))

    store, tries = SQLiteStore(path := tmp_path / "jobs.db"), []
    with (
        contextlib.closing(store),
        contextlib.closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as other,
    ):
        store._file.run(lambda db: db.set_trace_callback(try_to_write))
        for n in range(50):
            size, checkpoints = path.stat().st_size, len(tries)
            store.push([NewJob(str(n), "t", "q", "x" * (sqlite_file.WAL_LIMIT // 10))])
            assert (path.stat().st_size > size) == (len(tries) > checkpoints)
    assert tries == ["database is locked"] * 4


def test_the_log_stays_small_also_behind_a_link_and_after_a_long_read(tmp_path):
    def push(count):
        for _ in range(count):
            jobs.push("t", "x" * (sqlite_file.WAL_LIMIT // 4))
        return (tmp_path / "real.db-wal").stat().st_size / sqlite_file.WAL_LIMIT

    (tmp_path / "link.db").symlink_to("real.db")
    with mpqueue.JobQueue(tmp_path / "link.db") as jobs:
        with contextlib.closing(sqlite3.connect(tmp_path / "real.db")) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM jobs").fetchall()
            assert push(12) > 3
        assert push(12) < 1.5
        assert jobs.stats().todo == 24


def test_the_work_of_a_call_does_not_grow_with_the_store(tmp_path):
    def instructions(stored):
        store = SQLiteStore(tmp_path / f"{stored}.db")
        store.push([NewJob(f"other {n}", "other", "q", "") for n in range(stored)])
        store.push([NewJob(f"later {n}", "t", "q", "", 60) for n in range(stored)])
        store.push([NewJob(f"ready {n}", "t", "q", "") for n in range(stored)])
        steps = []
        store._file.run(lambda db: db.set_progress_handler(lambda: steps.append(1), 1))
        store.push([NewJob("new", "t", "q", "")])
        store.renew("r", "", 60)
        store.finish("r", [Outcome(job.id, "fail") for job in store.claim("r", "q", ["t"], 5, 2)])
        store.tick()
        assert (len(store.scan("fail", 0, 100)), len(store.survey().counts)) == (5, 3)
        store.dismiss("r")
        return len(steps)

    assert instructions(3000) == instructions(30)


@pytest.mark.parametrize("removed", ["jobs.db", "jobs.db*"])
def test_runners_and_pushers_follow_a_store_that_is_removed_and_made_again(tmp_path, removed):
    with mpqueue.JobQueue(tmp_path / "jobs.db") as runner, mpqueue.JobQueue(tmp_path / "jobs.db") as pusher:
        runner.register("abs", abs)
        runner.start(1)
        assert pusher.push("abs", -1).result(20) == 1
        with runner._store._file._lock:  # Or the runner might make new files between two of these removals.
            for path in tmp_path.glob(removed):
                path.unlink()
        assert pusher.push("abs", -2).result(20) == 2
        with mpqueue.JobQueue(tmp_path / "jobs.db") as newcomer:
            assert [job.args for job in newcomer.list()] == [[-2]]
