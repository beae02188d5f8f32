"""Policies apply to each item of a map, and change neither its batches nor its results."""

import collections
import logging
import os
import pickle

import pytest

import mpqueue
from tests import jobs

POLICIES = {
    "none": {},
    "listener": {"on_event": lambda event: None},
    "middleware": {"middleware": lambda job, call_next: call_next()},
    "validator": {"validators": mpqueue.validators.max_args(1)},
    "breaker": {"breaker": mpqueue.CircuitBreaker(100)},
    "max_pending": {"max_pending": 1000},
}


@pytest.mark.parametrize("policy", [*POLICIES, "debug"])
def test_a_chunk_crashes_as_a_whole_under_any_policy(policy, caplog):
    caplog.set_level(logging.DEBUG if policy == "debug" else logging.WARNING)
    with mpqueue.Pool(1, **POLICIES.get(policy, {})) as pool:
        results = pool.options(id=str).map(
            lambda n: n == 5 and os._exit(3), range(12), chunksize=4, errors="return"
        )
        assert [isinstance(each, mpqueue.Failure) for each in results] == [False] * 4 + [True] * 4 + [
            False
        ] * 4


@pytest.mark.parametrize("policy", POLICIES)
def test_items_are_batched_under_any_policy(policy):
    def ticket(_):
        return mpqueue._worker.context.state.ring.row.ticket

    with mpqueue.Pool(1, **POLICIES[policy]) as pool:
        tickets = set(pool.options(id=str, retries=1, time_limit=60).map(ticket, range(5000)))
    assert len(tickets) < 1000


def flaky(item):
    job = mpqueue.current_job()
    assert job.id == f"item {item}"
    if (item % 7 == 0 and job.attempt == 1) or item == 50:
        os._exit(1) if item == 21 else jobs.fail(OSError(item))
    return job.attempt


@pytest.mark.parametrize("chunksize", [None, 10])
def test_each_item_has_its_own_attempts_and_events(make_pool, chunksize):
    events = []
    pool = make_pool(on_event=events.append, redact=False)
    view = pool.options(id="item {}".format, retries=1, backoff=0)
    results = list(view.map(flaky, range(200), errors="return", chunksize=chunksize))
    again = {*range(0, 200, 7), *(range(20, 30) if chunksize else ())}
    assert results.pop(50).error.args == (50,)
    assert results == [1 + (n in again) for n in range(200) if n != 50]
    lives = collections.defaultdict(list)
    for event in events:
        if event.args and event.kind != "started":
            assert event.job_id == f"item {event.args[0]}"
            lives[event.args[0]].append((event.kind, event.attempt))
    for n in range(200):
        ending = (
            [("retrying", 1), ("failed" if n == 50 else "succeeded", 2)]
            if n in {50, *again}
            else [("succeeded", 1)]
        )
        assert lives[n] == [("submitted", 1), *ending], n
    stats = pool.stats()
    assert (stats.submitted, stats.succeeded, stats.failed, stats.retried) == (200, 199, 1, len(again) + 1)


@pytest.mark.parametrize("chunksize", [None, 3])
def test_the_id_of_an_item_is_taken_and_its_future_gives_its_result(make_pool, gate, chunksize):
    pool = make_pool(1)
    gate.block(pool, 1)
    results = pool.options(id=str).map(lambda n: [n], [1, 2, 1, 3], errors="return", chunksize=chunksize)
    jobs.eventually(lambda: pool.stats().waiting == 3)  # the call itself reads only for a moment
    with pytest.raises(mpqueue.DuplicateJob) as taken:
        pool.options(id="2").submit(abs, 2)
    gate.open()
    one, two, duplicate, three = results
    assert (one, two, three, taken.value.future.result(), duplicate.error.future.result()) == (
        [1],
        [2],
        [3],
        [2],
        [1],
    )
    assert pool.options(id="2").submit(abs, 2).result() == 2


def test_an_item_whose_result_cannot_be_loaded_is_told_as_failed(make_pool):
    events = []
    pool = make_pool(on_event=events.append)
    results = list(pool.map(lambda n: jobs.Unloadable() if n == 70 else n, range(99), errors="return"))
    [failed] = [event for event in events if event.kind == "failed"]
    assert isinstance(failed.error, pickle.UnpicklingError) and failed.error is results[70].error
    assert (pool.stats().succeeded, pool.stats().failed) == (98, 1)
