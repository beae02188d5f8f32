"""Queues, retries, middleware, validators, the breaker and events, on jobs and on the items of a map."""

import functools
import itertools
import json
import logging
import os
import threading
import time

import pytest

import mpqueue
from mpqueue import validators
from tests import jobs
from tests.jobs import eventually
from tests.pool.clocks import LIMIT, spend


@pytest.fixture(params=["workers", "inline"])
def make_either(request):
    """What does not depend on processes must hold inline too."""
    pools = []

    def make(**settings):
        pools.append(mpqueue.Pool(1, inline=request.param == "inline", **settings))
        return pools[-1]

    yield make
    for pool in pools:
        pool.stop()


def test_queues_get_their_weights_and_an_urgent_job_passes_a_backlog(make_pool, gate, tmp_path):
    pool = make_pool(1, queues={"high": 3, "default": 1})
    gate.block(pool, 1)
    path = str(tmp_path / "ran")
    for _ in range(20_000):
        pool.submit(jobs.note, path, "low")
    for _ in range(300):
        pool.options(queue="high").submit(jobs.note, path, "high")
    assert pool.stats().queues == {"high": 300, "default": 20_000}
    gate.open()
    pool.drain()
    assert jobs.notes(path)[:400] == ["high", "high", "low", "high"] * 100


@pytest.mark.parametrize("trouble", ["raise", "segfault", "spin"])
def test_retries_follow_errors_crashes_and_timeouts(pool, trouble):
    def job(good_attempt):
        if trouble == "spin" and mpqueue.current_job().attempt < good_attempt:
            spend()
        return jobs.trouble_until(good_attempt, trouble)

    view = pool.options(retries=2, backoff=0, time_limit=LIMIT, retry_on=ArithmeticError)
    succeeding, failing = view.submit(job, 3), view.map(job, [4])
    assert succeeding.result() == 3
    with pytest.raises((ZeroDivisionError, mpqueue.WorkerCrashed, mpqueue.JobTimeout)) as caught:
        list(failing)
    assert any("after 3 attempts" in note for note in caught.value.__notes__)
    assert (pool.stats().retried, pool.stats().failed, pool.stats().submitted) == (4, 1, 2)


def test_only_the_named_errors_are_retried_and_the_delay_doubles(make_either):
    events = []
    pool = make_either(on_event=lambda event: event.job_id and events.append(event))
    assert pool.options(retries=3, retry_on=OSError).submit(jobs.trouble_until, 2, "raise").exception()
    events.clear()
    assert pool.options(retries=3, backoff=0.02).submit(jobs.trouble_until, 4, "raise").result() == 4
    assert [event.kind for event in events] == [
        "submitted",
        *["started", "retrying"] * 3,
        "started",
        "succeeded",
    ]
    for attempt, (failed, started) in enumerate(zip(events[2:-1:2], events[3::2], strict=True)):
        assert started.time - failed.time >= 0.0199 * 2**attempt and started.attempt == attempt + 2


def test_a_waiting_retry_holds_its_id_but_no_worker(make_pool):
    pool = make_pool(1)
    late = pool.options(id="late", retries=1, backoff=1000).submit(jobs.trouble_until, 2, "raise")
    eventually(lambda: pool.stats().retried and not late.running())
    with pytest.raises(mpqueue.DuplicateJob):
        pool.options(id="late").submit(abs, 1)
    soon = pool.options(retries=1, backoff=0.1).submit(jobs.trouble_until, 2, "raise")
    assert late.cancel()
    pool.shutdown()
    assert soon.result() == 2


def test_a_killed_job_is_not_retried(pool, gate):
    future = pool.options(retries=5, backoff=0).submit(gate)
    gate.await_jobs()
    future.kill()
    assert isinstance(future.exception(), mpqueue.JobKilled) and pool.stats().retried == 0


def outer(job, call_next):
    return job, call_next()


def inner(job, call_next):
    try:
        return "inner", call_next()
    except ValueError:
        return "inner", "rescued"


def test_middleware_wraps_each_job_and_item_first_outermost(make_either):
    seen = []
    pool = make_either(middleware=[outer, inner], validators=[seen.append])
    info, result = pool.options(id="a").submit(int, "ff" * 400, base=16).result()
    assert info == seen[0] == ("a", "int", "default", 1, ("ff" * 400,), {"base": 16}, info.nbytes)
    assert result == ("inner", 16**800 - 1) and 800 < info.nbytes < 900
    mapped = list(pool.map(int, ["1", "x"], chunksize=2))
    assert mapped == [(seen[1], ("inner", 1)), (seen[2], ("inner", "rescued"))]
    with pytest.raises(AttributeError):
        info.name = "other"


@pytest.mark.parametrize(
    ("validator", "rejected"),
    [
        (validators.allow("len"), (max, "a")),
        (validators.match("l.n|ma"), (max, "a")),
        (validators.max_payload(200), (len, "a" * 1000)),
        (validators.max_args(1), (max, "a", "b")),
    ],
)
def test_validators_refuse_at_submit_and_fail_an_item(make_either, validator, rejected):
    pool = make_either(validators=[validator])
    with pytest.raises(mpqueue.JobRejected, match=r"expected .* got"):
        pool.options(id="a").submit(*rejected)
    assert pool.options(id="a").submit(len, "a").result() == pool.stats().submitted == 1
    [failure] = pool.map(rejected[0], *([arg] for arg in rejected[1:]), errors="return")
    assert isinstance(failure.error, mpqueue.JobRejected)


def test_a_maps_function_counts_towards_the_payload(make_either):
    pool = make_either(validators=[validators.max_payload(200)])
    [failure] = pool.map(functools.partial(max, "a" * 1000), "b", errors="return")
    assert isinstance(failure.error, mpqueue.JobRejected)


def test_a_retry_that_the_breaker_refuses_keeps_the_last_error(make_either):
    future = make_either(breaker=mpqueue.CircuitBreaker(1)).options(retries=1, backoff=0).submit(divmod, 1, 0)
    assert isinstance(future.exception(), mpqueue.CircuitOpen)
    assert isinstance(future.exception().__cause__, ZeroDivisionError)


def test_the_breaker_opens_for_one_name_and_closes_after_a_probe(make_either):
    breaker = mpqueue.CircuitBreaker(failures=2, cooldown=1000)
    pool = make_either(breaker=breaker)

    def outcomes(*items):
        return [type(pool.submit(int, item).exception()).__name__ for item in items]

    def cool_down():
        pool._engine._scheduler._attempts._open_until["int"] = 0

    assert outcomes("x", "1", "x", "x", "1") == [
        "ValueError",
        "NoneType",
        "ValueError",
        "ValueError",
        "CircuitOpen",
    ]
    assert pool.submit(abs, -1).result() == 1
    cool_down()
    assert outcomes("x", "1") == ["ValueError", "CircuitOpen"]
    cool_down()
    assert outcomes("1", "x", "1") == ["NoneType", "ValueError", "NoneType"]


def test_an_open_breaker_fails_the_backlog_and_lets_one_probe_through(make_pool, gate, tmp_path):
    def job(item):
        time.sleep(0.01)  # which keeps batches at one item
        return (item if item < 2 else breaker_is_open(item)) / 0

    breaker_is_open = jobs.Gate(tmp_path / "breaker")
    pool = make_pool(1, slots=1, breaker=mpqueue.CircuitBreaker(failures=2, cooldown=1000))
    failures = pool.map(job, range(200), errors="return")
    eventually(lambda: pool.stats().failed >= 2)
    breaker_is_open.open()
    assert sum(isinstance(each.error, mpqueue.CircuitOpen) for each in failures) > 190
    pool = make_pool(2, breaker=mpqueue.CircuitBreaker(failures=1, cooldown=0))
    assert pool.submit(gate, 1, 2).exception()
    probe, refused = pool.submit(gate, 1), pool.submit(gate, 2)
    assert isinstance(refused.exception(), mpqueue.CircuitOpen)
    gate.open()
    assert probe.result() == pool.submit(gate, 1).result() == 1


def test_events_tell_each_life_in_order_before_the_future_is_done(make_pool, gate):
    events = []
    pool = make_pool(1, on_event=events.append, name="photos")

    def kinds(future):
        return [event.kind for event in events if event.job_id == future.id]

    [blocker] = gate.block(pool, 1)
    eventually(lambda: kinds(blocker) == ["submitted", "started"])
    cancelled, crashed = pool.submit(abs, 1), pool.options(retries=1, backoff=0).submit(os._exit, 3)
    cancelled.cancel()
    gate.open()
    error = crashed.exception()
    assert kinds(crashed) == ["submitted", "started", "retrying", "started", "failed"]
    assert kinds(cancelled) == ["submitted", "cancelled"] and kinds(blocker)[-1] == "succeeded"
    failed = next(event for event in events if event.kind == "failed")
    assert failed == (
        "failed",
        crashed.id,
        "_exit",
        ("***",),
        {},
        "default",
        2,
        0,
        failed.time,
        failed.duration,
        error,
    )
    assert abs(failed.time - time.time()) < 100 and failed.duration >= 0
    pool.shutdown()
    assert [event.kind for event in events if event.name == "photos"] == [
        "worker_started",
        "worker_exited",
    ] * 3


def test_a_listener_may_raise_or_submit_but_not_wait(make_either, caplog):
    followers = []

    def follow(event):
        if event.kind == "succeeded" and event.name == "abs":
            followers.append(pool.submit(str, 1))

    pool = make_either(on_event=[lambda event: 1 / 0, follow], max_pending=1)
    assert list(pool.map(abs, range(20))) == list(range(20))
    pool.drain()
    assert [future.result() for future in followers] == ["1"] * 20 and "ZeroDivisionError" in caplog.text


def test_a_listener_that_would_wait_for_ever_is_told_so(make_pool, caplog):
    pool = make_pool(on_event=lambda event: event.name == "abs" and pool.submit(str, 1).result())
    assert pool.submit(abs, -1).result() == 1 and "in a listener" in caplog.text


@pytest.mark.parametrize(
    ("redact", "hidden", "shown"),
    [
        (True, ["hunter2", "alice"], []),
        ({"password"}, ["hunter2"], ["alice"]),
        (lambda args, kwargs: ((len(args),), {}), ["hunter2", "alice"], []),
        (False, [], ["hunter2", "alice"]),
    ],
)
def test_arguments_are_masked_in_logs_and_events(make_either, caplog, redact, hidden, shown):
    caplog.set_level(logging.DEBUG, "mpqueue")
    events = []
    pool = make_either(redact=redact, on_event=events.append)
    login = {"user": "alice", "more": [{"password": "hunter2"}]}
    pool.options(retries=1, backoff=0).submit(abs, login, password="hunter2")
    [failure] = pool.options(id=repr).map(abs, [login], errors="return")
    pool.shutdown()
    assert failure.item is login and "retrying" in caplog.text and "nobody looked" in caplog.text
    for text in caplog.text, repr(events):
        assert [secret in text for secret in hidden + shown] == [False] * len(hidden) + [True] * len(shown)


def test_a_trace_has_a_row_for_each_worker(make_pool, gate, tmp_path):
    with make_pool(trace=tmp_path / "trace.json") as pool:
        gate.block(pool)
        gate.open()
        list(pool.map(divmod, range(30), range(30), errors="return"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    assert sorted(rows.values()) == ["worker 0", "worker 1"] and len(spans) == 32
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_inline_jobs_run_here_and_now_through_the_same_pickling(tmp_path):
    def job(items):
        items.append(1)
        with mpqueue.critical():
            return os.getpid(), threading.get_ident(), jobs.describe_job()[0]

    items = []
    with mpqueue.Pool(inline=True, initializer=jobs.note, initargs=(tmp_path / "ran", "set up")) as pool:
        future = pool.options(id="a").submit(job, items)
        assert future.done() and future.result() == (os.getpid(), threading.get_ident(), "a") and items == []
        assert "cannot be pickled" in str(pool.submit(job, threading.Lock()).exception())
        assert "cannot be pickled" in str(pool.submit(threading.Lock).exception())
        assert list(itertools.islice(pool.map(abs, itertools.count()), 3)) == [0, 1, 2]
        pool.map(functools.partial(jobs.note, tmp_path / "ran"), iter("ab"))
        assert threading.active_count() == 1 and mpqueue.current_job() is None
    assert jobs.notes(tmp_path / "ran") == ["set up", "a", "b"]
