"""A runner in the test's own process: outcomes, policies and stopping."""

import itertools
import logging
import math
import os
import signal
import threading
import time
from concurrent.futures import Future
from unittest.mock import Mock

import pytest

import mpqueue
from mpqueue.durable import DIED, LOCK, MAX_DEATHS
from mpqueue.durable.running import dispatcher
from mpqueue.durable.settings import QueueSettings
from tests.durable.support import on_each_store
from tests.jobs import eventually, note, notes
from tests.programs import is_gone


@on_each_store
def test_jobs_run_once_each_in_the_order_pushed(jobs, tmp_path):
    jobs.register_many({"a": lambda n: note(tmp_path / "log", n), "b": lambda n: note(tmp_path / "log", n)})
    for n in range(20):
        jobs.push("ab"[n % 3 == 0], n)
    jobs.push_many("a", [(n,) for n in range(20, 2000)])
    jobs.run(1, until_empty=True)
    assert notes(tmp_path / "log") == [str(n) for n in range(2000)]
    assert jobs.stats() == (0, 0, 2000, 0, 0, 0, {"default": 0})
    assert {job.attempts for job in jobs.list()} == {1}
    assert jobs.health().runners == 0


@on_each_store
def test_a_task_sees_its_job_and_its_result_is_stored(make_queue):
    jobs = make_queue(queues={"default": 1, "images": 1})

    @jobs.task(queue="images")
    def describe(a, *, b):
        job = mpqueue.current_job()
        return (a, b), job.id, job.name, job.queue, job.attempt

    describe.options(id="x").push(1, b={"c": None})
    jobs.run(1, until_empty=True)
    assert make_queue().get("x").result(0) == [[1, {"c": None}], "x", "describe", "images", 1]


def remember(*values):
    global remembered
    remembered = values


@pytest.mark.parametrize("in_background", [False, True])
def test_a_runner_takes_the_settings_of_its_workers(jobs, in_background):
    jobs.register("look", lambda: (remembered[0], remembered[1].locked(), os.getpid()))
    pushed, events = [jobs.push("look") for _ in range(2)], []
    initargs = "text", threading.Lock()  # a lock cannot be pickled, so it has to be inherited
    settings = {
        "initializer": remember,
        "initargs": initargs,
        "max_tasks_per_child": 1,
        "on_event": events.append,
    }
    jobs.start(1, **settings) if in_background else jobs.run(1, until_empty=True, **settings)
    first, second = (job.result(30) for job in pushed)
    assert first[:2] == second[:2] == ["text", False]
    assert first[2] != second[2]
    eventually(lambda: "succeeded" in [event.kind for event in events])


def test_an_initializer_that_fails_ends_the_runner_and_costs_no_attempt(jobs):
    job = jobs.register("nothing", lambda: None).push()
    with pytest.raises(mpqueue.WorkerCrashed, match="ZeroDivisionError"):
        jobs.run(1, until_empty=True, initializer=lambda: 1 / 0)
    assert (job.state, job.attempts) == ("todo", 0)


@pytest.mark.parametrize("wrong", [{"max_memory": 0}, {"initializer": 5}, {"inline": True}])
def test_a_wrong_setting_of_the_workers_is_refused_at_the_call(jobs, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        jobs.start(1, **wrong)
    jobs.run(1, until_empty=True)


def test_a_failing_job_is_retried_then_dead_and_can_be_revived(jobs):
    @jobs.task
    def flaky():
        if (attempt := mpqueue.current_job().attempt) < 9:
            raise OSError(f"attempt {attempt} \udcff")
        return attempt

    job = flaky.push()
    jobs.run(1, until_empty=True)
    [dead] = jobs.list("fail")
    assert (dead.attempts, dead.error) == (6, "OSError: attempt 6 \\udcff")
    with pytest.raises(mpqueue.JobFailed, match="6 attempts: OSError: attempt 6") as caught:
        job.result()
    assert "in flaky" in str(caught.value.__cause__)
    jobs.retry(job.id)
    jobs.run(1, until_empty=True)
    assert (job.result(), job.error) == (9, None)


def test_a_waiting_retry_is_in_the_retry_set_and_holds_no_worker(memory):
    memory.register("fails", lambda: 1 / 0, backoff=60)
    memory.register("works", lambda: 1)
    waiting = memory.push("fails")
    memory.start(1)
    assert memory.push("works").result(20) == 1
    assert list(memory.list("retry")) == [waiting]
    assert waiting.error == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("fn", "settings", "attempts", "error"),
    [
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            {"retries": 2},
            3,
            "WorkerCrashed: job 'bad' .* crashed.*SIGKILL",
        ),
        (lambda: time.sleep(60), {"retries": 1, "time_limit": 0.1}, 2, "JobTimeout"),
        (lambda: {}[0], {"retry_on": OSError}, 1, "KeyError"),
        (lambda: {"a": {1}}, {}, 1, r"the result of bad, at \['a'\], is of type set"),
    ],
    ids=["crash", "timeout", "not in retry_on", "result is not JSON"],
)
def test_a_jobs_trouble_is_its_own(memory, fn, settings, attempts, error):
    memory.register("bad", fn, **settings)
    memory.register("good", abs)
    before, bad, after = memory.push("good", -1), memory.push("bad"), memory.push("good", -2)
    memory.run(2, until_empty=True)
    with pytest.raises(mpqueue.JobFailed, match=error):
        bad.result(0)
    assert (bad.attempts, before.result(0), after.result(0)) == (attempts, 1, 2)


def test_a_runner_leaves_the_jobs_that_it_cannot_run(make_queue, caplog):
    pusher, jobs = make_queue(queues={"default": 1, "gpu": 1}), make_queue()
    jobs.register("known", abs)
    left = [pusher.push("unknown"), pusher.options(queue="gpu").push("known", 1)]
    pusher.push("known", 1)
    jobs.run(1, until_empty=True)
    assert [(job.state, job.attempts) for job in jobs.list()] == [("todo", 0), ("todo", 0), ("done", 1)]
    assert list(jobs.list("todo")) == left
    assert "no such task" in caplog.text and "no queue 'gpu'" in caplog.text


def test_a_delayed_job_waits_and_lets_others_pass(jobs):
    now = jobs.register("now", time.time)
    pushed = time.time()
    distant, late, early = now.options(delay=3600).push(), now.options(delay=0.4).push(), now.push()
    jobs.start(1)
    assert early.result(60) >= pushed
    assert late.result(60) >= pushed + 0.4
    assert distant.state == "todo"


def test_only_done_jobs_with_fresh_ids_are_removed_after_keep(make_queue):
    jobs = make_queue(keep=0.05, retries=0)
    invert = jobs.register("invert", lambda x: 1 / x)
    kept = [invert.options(id="named").push(1), invert.push(0)]
    invert.push(1)
    jobs.start(1)
    eventually(lambda: list(jobs.list()) == kept)
    assert [job.state for job in kept] == ["done", "fail"]


def test_queues_take_turns_by_weight(make_queue, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "START_WITHIN", math.inf)  # A job that is given back has had its turn.
    jobs = make_queue(queues={"high": 3, "low": 1})
    task = jobs.register("note", lambda queue: note(tmp_path / "log", queue))
    for queue in ("low", "high"):
        task.options(queue=queue).push_many([(queue,)] * 300)
    jobs.run(1, until_empty=True)
    order = notes(tmp_path / "log")
    assert order[:8] == ["high", "high", "low", "high"] * 2
    assert (order[:400].count("high"), len(order)) == (pytest.approx(300, abs=6), 600)


def test_middleware_wraps_the_call_in_the_worker(make_queue):
    def outer(job, call_next):
        return [job.name, job.args, job.attempt, os.getpid() != caller, call_next()]

    caller = os.getpid()
    jobs = make_queue(middleware=[outer, lambda job, call_next: call_next() + 1])
    job = jobs.register("abs", abs).push(-1)
    jobs.run(1, until_empty=True)
    assert job.result(0) == ["abs", [-1], 1, True, 2]


def test_an_open_circuit_leaves_jobs_unclaimed_until_a_probe_succeeds(make_queue, tmp_path):
    breaker = mpqueue.CircuitBreaker(failures=3, cooldown=0.3)
    jobs = make_queue(breaker=breaker, retries=0)
    jobs.register_many({"read": (tmp_path / "cure").read_text, "other": abs})
    jobs.push_many("read", [()] * 20)
    jobs.start(1)
    assert jobs.push("other", -1).result(20) == 1
    eventually(lambda: jobs.stats().fail >= 4)
    (tmp_path / "cure").touch()
    eventually(lambda: jobs.stats()[:2] == (0, 0))
    records = jobs._store.scan(None, 0, 20)
    failed = [record for record in records if record.state == "fail"]
    assert {record.attempts for record in records} == {1} and records[-1].state == "done"
    for before, probe in itertools.pairwise(records[2 : len(failed) + 1]):
        assert probe.started - before.started >= 0.29


def test_events_tell_a_jobs_life_and_mask_its_arguments(make_queue, caplog):
    events = []
    jobs = make_queue(on_event=events.append, redact={"password"}, retries=1, backoff=0)
    caplog.set_level(logging.DEBUG, "mpqueue")
    login = jobs.register("login", lambda user, password: 1 / len(user))
    good, bad, gone = (login.push(user, password="hunter2") for user in ("ann", "", "bob"))
    jobs.remove(gone.id)
    jobs.run(1, until_empty=True)
    life = {job: [(e.kind, e.attempt) for e in events if e.job_id == job.id] for job in (good, bad, gone)}
    assert life[good] == [("submitted", 1), ("started", 1), ("succeeded", 1)]
    assert life[bad] == [("submitted", 1), ("started", 1), ("retrying", 1), ("started", 2), ("failed", 2)]
    assert [kind for kind, _ in life[gone]] == ["submitted", "cancelled"]
    [failed] = [event for event in events if event.kind == "failed"]
    assert (failed.name, failed.args, failed.kwargs, failed.worker) == (
        "login",
        ("",),
        {"password": "***"},
        0,
    )
    assert isinstance(failed.error, ZeroDivisionError)
    assert {"worker_started", "worker_exited"} < {event.kind for event in events}
    assert good.id in caplog.text and "hunter2" not in caplog.text


def test_a_task_may_be_registered_after_the_start_and_the_runner_restarted(memory):
    for name in ("first", "second"):
        memory.start(1)
        with pytest.raises(RuntimeError, match="already"):
            memory.start()
        assert memory.register(name, lambda name=name: name).push().result(20) == name
        assert memory.health().runners == 1
        memory.stop()


def test_stop_gives_the_grace_and_puts_the_rest_back(jobs, gate):
    @jobs.task
    def nap(seconds):
        gate()
        time.sleep(seconds)

    short, *_ = nap.push_many([(0.1,), (600,), (0,)])
    jobs.start(2)
    gate.await_jobs(2)
    (patient := threading.Thread(target=jobs.stop, args=(100,))).start()
    eventually(lambda: jobs.consumer.active_runner._stopping)
    gate.open()
    short.result(20)
    jobs.stop(grace=0.1)
    patient.join()
    assert [(job.state, job.attempts) for job in jobs.list()] == [("done", 1), ("todo", 0), ("todo", 0)]


def test_stop_ends_a_run_from_another_thread_or_a_listener(make_queue):
    jobs = make_queue(on_event=lambda event: event.kind == "succeeded" and jobs.stop())
    job = jobs.register("abs", abs).push(-1)
    jobs.run(1)
    assert job.result(0) == 1
    (thread := threading.Thread(target=jobs.run, args=(1,))).start()
    eventually(lambda: jobs.health().runners)
    jobs.stop()
    thread.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_running_job_cannot_be_retried_and_is_stopped_by_remove(jobs, tmp_path):
    @jobs.task
    def lingers():
        note(tmp_path / "log", os.getpid())
        time.sleep(600)

    job = lingers.push()
    jobs.start(1)
    [worker] = eventually(lambda: notes(tmp_path / "log"))
    with pytest.raises(ValueError, match="running"):
        jobs.retry(job.id)
    jobs.remove(job.id)
    eventually(lambda: is_gone(worker))
    assert not list(jobs.list())


def test_jobs_claimed_ahead_go_back_when_they_wait_behind_a_long_one(jobs):
    sleep = jobs.register("sleep", time.sleep)
    sleep.push_many([(0,)] * 200 + [(60,)] * 50)
    jobs.start(1)
    eventually(lambda: jobs.stats()[:3] == (49, 1, 200))
    assert {job.attempts for job in jobs.list("todo")} == {0}
    jobs.stop(0)


def holding(memory, *futures):
    """A dispatcher for one worker, which holds a job for each future. Only the first two were claimed long ago."""
    work = Mock(ahead=0.01)
    made = dispatcher.Dispatcher(memory._store, "r", QueueSettings(), work, Mock(count=1), Mock(), Mock())
    for n, future in enumerate(futures):
        made._held[str(n)] = Mock(future=future, record=Mock(id=str(n)), since=0 if n < 2 else math.inf)
    return made


def test_a_job_that_is_given_back_is_not_overtaken_by_one_that_was_claimed_later(memory):
    futures, cancelled = [Future() for _ in range(3)], []
    futures[0].set_running_or_notify_cancel()
    for future in futures:
        future.add_done_callback(cancelled.append)
    holding(memory, *futures).give_back_stale()
    assert cancelled == [futures[2], futures[1]]


def test_a_job_that_ends_during_a_collection_is_not_collected_after_the_next(memory):
    looks = itertools.count()  # Both jobs end, in their order, just after the first look at either.
    made = holding(memory, *(Mock(done=lambda: next(looks) > 0) for _ in range(2)))
    made.collect()
    assert list(made._held) != ["0"]


def test_a_slow_listener_does_not_cost_the_lease(make_queue):
    def dawdle(event):
        if event.kind == "succeeded":
            later = jobs._store.leases()[0].ends + 0.6
            renewed.append(
                eventually(lambda: (new := jobs._store.leases()[0]).ends > later and not new.lapsed)
            )

    renewed = []
    jobs = make_queue(lease=0.6, on_event=dawdle)
    jobs.register("abs", abs).push(1)
    jobs.run(1, until_empty=True)
    assert renewed == [True]


def test_a_claim_whose_reply_was_lost_is_given_back(memory, monkeypatch):
    def lose_reply(*args):
        monkeypatch.undo()
        memory._store.claim(*args)
        raise mpqueue.StoreError("the connection broke")

    job = memory.register("abs", abs).push(-1)
    monkeypatch.setattr(memory._store, "claim", lose_reply)
    memory.run(1, until_empty=True)
    assert (job.result(0), job.attempts) == (1, 1)


def test_a_job_that_breaks_every_pool_fails_at_the_limit_and_harms_no_other(memory, tmp_path, monkeypatch):
    def initializer():
        if (tmp_path / "broken").exists():
            raise OSError("no worker can start")

    @memory.task(retries=0)
    def breaks_pool():
        (tmp_path / "broken").touch()
        os.killpg(os.getpgid(os.getppid()), signal.SIGKILL)  # the template and its spare
        time.sleep(60)

    monkeypatch.setattr(memory.consumer, "_make_initializer", lambda client: initializer)
    events = []
    memory.consumer.client.configure(memory._store, on_event=events.append)
    memory.register("abs", abs).push_many([(-1,)] * 200)  # after these, the runner claims ahead
    guilty, after = breaks_pool.push(), memory.push_many("abs", [(-1,)] * 5)
    for deaths in range(1, MAX_DEATHS + 1):
        with pytest.raises(mpqueue.WorkerCrashed):
            memory.run(1, until_empty=True)
        (tmp_path / "broken").unlink()
        assert guilty.attempts == deaths
        assert [(job.state, job.attempts) for job in after] == [("todo", 0)] * 5
    assert (guilty.state, guilty.error) == ("fail", DIED)
    assert [event.job_id for event in events if event.kind == "failed"] == [guilty.id]
    memory.run(1, until_empty=True)
    assert memory.stats().done == 205


def test_a_pool_whose_workers_cannot_start_ends_the_runner_and_harms_no_job(memory, monkeypatch):
    monkeypatch.setattr(memory.consumer, "_make_initializer", lambda client: lambda: 1 / 0)
    memory.register("abs", abs).push_many([(-1,)] * 3)
    with pytest.raises(mpqueue.WorkerCrashed, match="initializer"):
        memory.run(2, until_empty=True)
    assert [(job.state, job.attempts) for job in memory.list()] == [("todo", 0)] * 3


class Problems(Exception):
    def __len__(self):
        return 0


def test_a_falsy_exception_fails_its_job_like_any_other(memory):
    @memory.task(retries=1)
    def complain():
        raise Problems("none listed")

    bad, good = complain.push(), memory.register("abs", abs).push(0)
    memory.run(1, until_empty=True)
    with pytest.raises(mpqueue.JobFailed, match=r"2 attempts: .*Problems: none listed") as caught:
        bad.result(0)
    assert "in complain" in str(caught.value.__cause__)
    assert good.result(0) == 0


def test_an_open_circuit_reaches_neither_a_restarted_runner_nor_another_queue(memory):
    breaker = mpqueue.CircuitBreaker(failures=1, cooldown=3600)
    with (
        mpqueue.JobQueue(memory._store, breaker=breaker, retries=0) as first,
        mpqueue.JobQueue(memory._store, breaker=breaker, retries=0) as second,
    ):
        for jobs in first, first, second:
            parse = jobs.register("parse", int)
            good, bad = parse.push("1"), parse.push("x")
            jobs.start(1)
            assert good.result(20) == 1
            eventually(lambda bad=bad: bad.state == "fail")
            jobs.stop()


def test_a_lock_ends_a_run_until_empty_with_its_cause(memory):
    job = memory.register("abs", abs).push(1)
    memory._store.swap(LOCK, None, b"backup")
    with pytest.raises(mpqueue.StoreError, match="locked: backup"):
        memory.run(1, until_empty=True)
    assert job.state == "todo"


def test_health_counts_a_runner_as_soon_as_it_has_started(jobs):
    jobs.start(1)
    assert jobs.health() == (True, None, 1)


def test_an_idle_runner_that_is_stopped_does_not_wait_twice_for_a_silent_store(memory, monkeypatch):
    memory.start(1)
    waits = []

    def time_out(*args):
        waits.append(args)
        memory.stop()
        raise mpqueue.StoreError("timed out")

    for call in ("wait", "renew", "survey"):
        monkeypatch.setattr(type(memory._store), call, time_out)
    eventually(lambda: memory.consumer.active_runner is None)
    assert len(waits) == 1


def test_jobs_see_the_program_as_it_was_when_the_runner_started(jobs, monkeypatch):
    read = jobs.register("read", os.getenv)
    monkeypatch.setenv("COLOUR", "a")
    jobs.start(1)
    for value in "ab":
        monkeypatch.setenv("COLOUR", value)
        assert read.push("COLOUR").result(20) == "a"
