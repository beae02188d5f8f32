"""A change that is not plain brings new workers where that is harmless, and else a copy and a warning."""

import decimal
import fcntl
import functools
import gc
import itertools
import os
import platform as system
import random
import signal
import sqlite3
import sys
import threading
import time
import types
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.linear_model import LinearRegression

import mpqueue
from mpqueue._state.following.pacing import Pacer
from mpqueue._state.forking import threads
from tests import jobs
from tests.programs import Platform, forked_only, on_both_platforms


@pytest.fixture
def platform():
    return Platform(robust=True, fork=True)


@pytest.fixture(autouse=True)
def script(monkeypatch):
    """Sets this module's globals for one test."""
    return lambda **values: [monkeypatch.setitem(globals(), *each) for each in values.items()]


STATE = OTHER = None


class Forgetful:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getstate__(self):
        return {}


def read_state(_=None):
    return [vars(each) for each in STATE]


def pid_and(fn, *args):
    return os.getpid(), fn(*args)


def test_a_plain_change_keeps_the_workers_and_any_other_replaces_them(make_pool, script):
    script(STATE=[types.SimpleNamespace(n=1)])
    pool, pids = make_pool(1), []
    for value in 2, np.ones(1), {"a": pd.Series([1]).name}, Forgetful(n=1), 3:
        STATE[0].n = value
        pid, [seen] = pool.submit(pid_and, read_state).result()
        assert vars(seen["n"]) == {} if isinstance(value, Forgetful) else seen == read_state()[0]
        pids.append(pid)
    assert pids[0] == pids[2] != pids[3] == pids[4] and pool.stats().restarts == 1


def test_using_a_frame_or_a_model_in_the_caller_keeps_the_workers(make_pool, script):
    table = pd.DataFrame({"x": np.arange(50_000.0), "word": "a"})
    script(STATE=LinearRegression().fit(table[["x"]], table.x), OTHER=table)
    job = lambda _: (os.getpid(), STATE.predict(OTHER[["x"]]).sum(), OTHER.groupby("word").size().item())  # noqa: E731
    pool = make_pool(1)
    assert len({next(pool.map(job, [job(0) and repr(table)])) for _ in range(3)}) == 1


def test_a_map_restarts_for_what_only_its_items_reach(make_pool, script):
    script(STATE=[])
    pool = make_pool(1)
    pool.start()
    for n in 1, 2:
        STATE[:] = [Forgetful(n=n)]
        assert list(pool.map(lambda read: read(), iter([read_state] * 3))) == [[{"n": n}]] * 3


def hold_job(pool, gate, tmp_path):
    gate.block(pool, 1)


def open_map(pool, gate, tmp_path):
    return pool.map(abs, iter(int, 1), buffersize=1)


def lock_file(pool, gate, tmp_path):
    fcntl.flock(file := open(tmp_path / "lock", "w"), fcntl.LOCK_EX)  # noqa: SIM115
    return file


@pytest.mark.parametrize(
    ("hinder", "reason"),
    [(hold_job, "unfinished jobs"), (open_map, "unfinished|open"), (lock_file, "locked")],
)
def test_a_pool_that_cannot_restart_says_why_once(make_pool, script, gate, tmp_path, hinder, reason):
    script(STATE=[])
    pool = make_pool(2)
    pool.start()
    held = hinder(pool, gate, tmp_path)
    with pytest.warns(RuntimeWarning, match=f"STATE'.*'Forgetful'.*({reason})") as caught:
        for n in 1, 2:
            STATE[:] = [Forgetful(n=n)]
            assert pool.submit(read_state).result() == [{}]
    # The cost depends on the machine.
    assert sum("has taken" not in str(each.message) for each in caught) == 1
    assert pool.stats().restarts == 0
    gate.open(), held and held.close()


def test_a_checkpoints_own_lock_does_not_stop_a_restart(make_pool, script, tmp_path):
    script(STATE=[])
    pool = make_pool(1)
    pool.start()
    STATE.append(Forgetful(n=1))
    assert list(pool.map(read_state, [0], checkpoint=tmp_path / "kept")) == [[{"n": 1}]]


def test_too_much_to_look_through_is_right_with_new_workers_and_without(make_pool, script):
    script(STATE=[{"n": 0} for _ in range(30_000)])
    for initializer in None, int:
        pool = make_pool(1, initializer=initializer)
        for STATE[-1]["n"] in range(3):
            assert pool.submit(lambda: STATE[-1]["n"]).result() == STATE[-1]["n"]
        assert pool.stats().restarts == (0 if initializer else 2)


def test_the_time_within_a_submit_is_no_pause(make_pool, script):
    script(STATE=[{"n": 0} for _ in range(30_000)])
    pool, now = make_pool(1, validators=[lambda _: now.append(now[-1] + 1)]), [0]
    pool._engine.caller_state.pacer._clock = lambda: now[-1]
    with mock.patch.object(Pacer, "look", autospec=True, side_effect=Pacer.look) as look:
        futures = [pool.submit(lambda: len(STATE)) for _ in range(5)]
        assert len(now) > 5 and not look.called
        assert [each.result() for each in futures] == [30_000] * 5
        assert pool.submit(lambda: len(STATE)).result() == 30_000 and look.called


class App:
    def __init__(self):
        self.scale, self.model, self.pending = 3, None, []

    @property
    def factor(self):
        return self.scale

    def apply(self, n):
        return [n * self.factor for _ in "x"][0], self.model  # noqa: RUF015


def load_model():
    STATE.model = "loaded"


@on_both_platforms
@pytest.mark.parametrize(
    "job", [lambda n: STATE.apply(n), lambda n: App.apply(STATE, n)], ids=["attributes", "whole"]
)
def test_an_edit_of_one_attribute_leaves_the_others_alone(make_pool, script, job):
    script(STATE=App())
    pool = make_pool(1, initializer=load_model)
    for STATE.scale in range(4):
        STATE.pending.append(pool.submit(job, 2))
        assert STATE.pending[-1].result() == (2 * STATE.scale, "loaded")


def test_what_a_job_does_not_reach_of_an_object_is_not_looked_at(make_pool, script):
    script(STATE=App())
    pool = make_pool(1)
    for n in range(3):
        STATE.map, STATE.rows = pool.map, (row for row in ())
        assert pool.submit(lambda n: STATE.apply(n), n).result() == (3 * n, None)
    assert pool.stats().restarts == 0


class Folder:
    def __init__(self, path):
        self.path = path

    def __del__(self):
        jobs.note(self.path, os.getpid())


def test_no_worker_finalises_a_global_a_closures_variable_or_an_argument(make_pool, script, tmp_path):
    log = str(tmp_path / "finalised")
    script(STATE=Folder(log))
    with make_pool(1, initializer=int) as pool, pytest.warns(RuntimeWarning, match="STATE'"):
        for _ in range(3):
            globals()["STATE"] = folder = Folder(log)
            assert pool.submit(lambda given: STATE.path == folder.path == given.path, folder).result()  # noqa: B023
            pool.submit(gc.collect).result()
    assert set(jobs.notes(log)) == {str(os.getpid())}


@functools.lru_cache(2)
def cached(key):
    return types.SimpleNamespace(rate=1) if key == "settings" else os.environ["RATE"]


@pytest.mark.parametrize("cached_first", [True, False])
def test_an_edit_of_a_cached_object_is_seen(make_pool, cached_first):
    cached.cache_clear(), cached_first and cached("settings")
    pool = make_pool(1)
    assert pool.submit(lambda: cached("settings").rate).result() == 1
    cached("settings").rate = 2
    assert pool.submit(lambda: cached("settings").rate).result() == 2


def test_a_full_cache_that_is_cleared_is_cleared_in_workers_and_one_that_grows_is_left(
    make_pool, monkeypatch
):
    cached.cache_clear(), monkeypatch.setenv("RATE", "old"), cached("a")
    pool = make_pool(1)
    assert pool.submit(cached, "a").result() == "old"
    monkeypatch.setenv("RATE", "new"), cached("b")
    assert pool.submit(cached, "a").result() == "old"
    cached.cache_clear(), cached("c"), cached("d")
    assert pool.submit(cached, "a").result() == "new" and pool.stats().restarts == 0


def test_a_connection_that_takes_the_address_of_another_is_told_from_it(make_pool, script, tmp_path):
    pool = make_pool(1)
    script(STATE=None)
    for name in "abc":
        globals()["STATE"] = sqlite3.connect(tmp_path / name)
        assert pool.submit(lambda: STATE.execute("pragma database_list").fetchone()[2]).result()[-1] == name
        STATE.close()
        globals()["STATE"] = None
        gc.collect()


@pytest.mark.parametrize("reached_first", [True, False])
def test_the_end_of_a_patch_is_seen(make_pool, reached_first):
    pool, job = make_pool(1), lambda: system.machine()
    with mock.patch("platform.machine", return_value="fake"):
        assert pool.submit(job if reached_first else lambda: "fake").result() == "fake"
    assert pool.submit(job).result() == job()


def third(value):
    return value / 3


def depth(n=0):
    try:
        return depth(n + 1)
    except RecursionError:
        return n


def test_a_setting_is_seen_in_the_middle_of_a_burst(make_pool):
    pool, futures, limit = make_pool(1), [], sys.getrecursionlimit()
    for n in range(1, 50):
        with decimal.localcontext() as context:
            context.prec = n
            futures.append(pool.submit(third, decimal.Decimal(1)))
    assert [len(str(each.result())) - 2 for each in futures] == list(range(1, 50))
    try:
        futures = [sys.setrecursionlimit(500 + n) or pool.submit(depth) for n in range(20)]
    finally:
        sys.setrecursionlimit(limit)
    assert len({each.result() - n for n, each in enumerate(futures)}) == 1


def test_an_edit_that_is_undone_after_its_job_is_seen_however_many_looks_came_before(make_pool, script):
    script(STATE=np.ones(1 << 19))
    pool = make_pool(1)
    for n in [0] * 100 + [1, 0, 2, 0]:
        STATE[0] += n
        assert pool.submit(lambda: STATE[0]).result() == 1 + n
        STATE[0] -= n


def test_a_dict_that_another_thread_edits_is_still_followed(make_pool, script):
    script(STATE={"rate": 0} | {n: App() for n in range(50)})
    pool, stop = make_pool(1, initializer=int), threading.Event()

    def churn():
        while not stop.is_set():
            STATE[object] = 1
            time.sleep(0)
            del STATE[object]

    (thread := threading.Thread(target=churn)).start()
    try:
        for STATE["rate"] in range(30):
            assert pool.submit(lambda: STATE["rate"]).result() == STATE["rate"]
    finally:
        stop.set(), thread.join()


class Intruder:
    """Adds to the dict that is being pickled, as another thread might, the first few times."""

    def __getstate__(self):
        if len(STATE) < 5:
            STATE[len(STATE)] = None


def test_a_copy_is_made_although_edits_disturb_several_attempts(make_pool, script):
    script(STATE={"rate": 0})
    pool = make_pool(1, initializer=int)
    pool.start()
    STATE.update(rate=1, intruder=Intruder())
    with pytest.warns(RuntimeWarning, match="get a copy"):
        assert pool.submit(lambda: (STATE["rate"], len(STATE))).result() == (1, 5)


RNG = random.Random(1)


def test_streams_never_repeat_across_restarts(make_pool):
    pool, drawn = make_pool(1), set()
    for _ in range(3):
        drawn |= {*pool.submit(lambda: (RNG.random(), random.random())).result()}
        pool.restart()
    assert len(drawn) == 6


@on_both_platforms
def test_restart_drains_and_runs_the_initializer_again_and_unread_results_still_load(make_pool, tmp_path):
    pool = make_pool(2, initializer=jobs.note, initargs=(tmp_path / "starts", "start"))
    before = {each.pid for each in pool.workers()}
    jobs.eventually(lambda: len(jobs.notes(tmp_path / "starts")) == 2)

    class Late:
        pass

    future, results = pool.submit(lambda: time.sleep(0.05) or Late()), pool.map(abs, iter(range(99)))
    pool.restart(), pool.restart()
    assert future.done() and type(future.result()) is Late and list(results) == list(range(99))
    assert pool.submit(isinstance, Late(), Late).result() and before.isdisjoint(
        each.pid for each in pool.workers()
    )
    jobs.eventually(lambda: len(jobs.notes(tmp_path / "starts")) >= 4)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.restart()


def test_a_stopped_worker_does_not_hold_up_a_restart(make_pool, monkeypatch):
    monkeypatch.setattr("mpqueue._engine.processes.workers._KILL_AFTER", 0.1)
    pool = make_pool(2)
    jobs.eventually(lambda: all(each.state == "idle" for each in pool.workers()))
    os.kill(pool.workers()[0].pid, signal.SIGSTOP)
    pool.restart()
    assert pool.submit(abs, -1).result(20) == 1


def seconds_run(thread):
    return sum(each.user_time for each in psutil.Process().threads() if each.id == thread.native_id)


def test_no_fork_is_made_beside_a_thread_that_is_in_a_native_call(script, monkeypatch):
    monkeypatch.setattr(threads, "PATIENCE", 0.05)
    script(STATE=[])
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    endless = "with recursive t(n) as (select 1 union all select n from t) select count(*) from t"

    def query():
        with pytest.raises(sqlite3.OperationalError):
            connection.execute(endless)

    with mpqueue.Pool(1) as forked, mpqueue.Pool(1) as late:
        forked.start()
        (thread := threading.Thread(target=query, name="query")).start()
        try:
            # Only the query can take that long, so the thread has left Python for good.
            jobs.eventually(lambda: seconds_run(thread) > 0.1)
            assert "'query'" in str(late.submit(int, "x").exception().__notes__)
            STATE.append(Forgetful())
            with pytest.warns(RuntimeWarning, match="could not restart.*'query'"):
                forked.submit(read_state).result()
        finally:
            connection.interrupt(), thread.join(), connection.close()


@pytest.mark.parametrize(("looks", "is_given_up"), [(3, False), (1000, True)])
def test_a_thread_that_only_waits_for_a_core_gets_longer(monkeypatch, looks, is_given_up):
    starved, seconds = types.SimpleNamespace(name="starved", native_id=-1), itertools.count()
    states = itertools.chain([0] * looks, itertools.repeat(None))
    monkeypatch.setattr(threads, "time", types.SimpleNamespace(monotonic=seconds.__next__))
    monkeypatch.setattr(threads, "_ticks_if_awake", lambda task: next(states) if task == -1 else None)
    with mock.patch("threading.enumerate", return_value=[starved]):
        name = threads.await_sleep()
    assert name == ("starved" if is_given_up else None)


@forked_only
def test_the_callers_garbage_is_not_finalised_right_after_the_fork(programs):
    programs.run("""
        import gc
        class Folder:
            def __del__(self): jobs.note("finalised", os.getpid())
        def drop_one():
            gc.collect()
            folder = Folder()
            folder.cycle = folder
        caller = os.getpid()
        os.register_at_fork(
            before=lambda: os.getpid() == caller and drop_one(),
            after_in_child=lambda: [[] for _ in range(100_000)],
        )
        with Pool(1) as pool:
            assert pool.submit(gc.isenabled).result() and gc.isenabled()
        gc.collect()
        assert jobs.notes("finalised") == [str(caller)]
        gc.disable()
        with Pool(1) as pool:
            assert not pool.submit(gc.isenabled).result() and not gc.isenabled()
    """)
