"""The promises of `Store`, as tests. To run them on a store of your own, in a file that pytest collects:

from mpqueue.durable.conformance import StoreConformance

class TestMyStore(StoreConformance):
    @pytest.fixture
    def store(self):
        return MyStore(...)  # empty, and new for each test
"""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .store import (
    DIED,
    LOCK,
    MAX_DEATHS,
    PAGE_BYTES,
    STATES,
    Lease,
    NewJob,
    Outcome,
    Record,
    State,
    Store,
    pages,
)

_SOON = 0.2


def _push(store: Store, *ids: str, name: str = "t", queue: str = "q", delay: float = 0) -> int:
    return store.push([NewJob(each, name, queue, "[[],{}]", delay) for each in ids])


def _claim(
    store: Store, limit: int = 100, runner: str = "r", names: Sequence[str] = ("t",), deaths: int = 2
) -> list[str]:
    store.renew(runner, "", 60)
    return [record.id for record in store.claim(runner, "q", names, limit, deaths)]


def _one(store: Store, job_id: str) -> Record:
    return store.get([job_id])[job_id]


def _listed(store: Store, state: State | None = None) -> list[str]:
    return [record.id for page in pages(store, state) for record in page]


def _one_in_each_state(store: Store) -> None:
    """Each job's ID is its state."""
    _push(store, "running", "done", "retry", "fail")
    _claim(store)
    store.finish("r", [Outcome("done", "done"), Outcome("retry", "retry", wait=60), Outcome("fail", "fail")])
    _push(store, "todo", "hold")
    store.move(["hold"], ["todo"], "hold")


def _same(found: object, expected: object) -> None:
    """pytest explains a plain `assert` only in modules that it rewrites, and `-O` removes it."""
    if found != expected:
        raise AssertionError(f"expected {expected!r}, got {found!r}")


class StoreConformance:
    def test_is_a_store_that_starts_empty(self, store: Store) -> None:
        _same(isinstance(store, Store), True)
        _same(store.survey(), ({}, None, None))
        _same((store.get(["a"]), store.scan(None, 0, 10), store.leases()), ({}, [], []))

    def test_an_empty_push_changes_nothing(self, store: Store) -> None:
        _same((store.push(()), store.survey()), (0, ({}, None, None)))

    def test_a_pushed_job_reads_back(self, store: Store) -> None:
        odd = "é 1:2 '\"\\/ \U0001f600"
        _same(store.push([NewJob(odd, odd + "n", odd + "q", '[["\\udcff"],{}]')]), 1)
        record = _one(store, odd)
        _same(
            record[1:12], (odd, odd + "n", odd + "q", '[["\\udcff"],{}]', "todo", 0, 0, 0, None, None, None)
        )
        _same((abs(record.pushed - time.time()) < 600, record.started, record.ended), (True, None, None))
        _same(store.survey().counts, {("todo", odd + "q", odd + "n"): 1})

    def test_an_id_is_taken_in_every_state_until_its_job_is_removed(self, store: Store) -> None:
        _one_in_each_state(store)
        _same(_push(store, *STATES, "new", "new"), 1)
        _same([_one(store, state).state for state in STATES], list(STATES))
        _same(store.move(STATES, STATES, None), len(STATES))
        _same(store.survey()[:2], ({("todo", "q", "t"): 1}, None))
        _same((store.renew("r", "", 60), _push(store, *STATES)), (set(), len(STATES)))

    def test_survey_and_scan_know_every_state(self, store: Store) -> None:
        _one_in_each_state(store)
        _same(store.survey().counts, {(state, "q", "t"): 1 for state in STATES})
        _same([_listed(store, state) for state in STATES], [[state] for state in STATES])
        _same(_listed(store), ["running", "done", "retry", "fail", "todo", "hold"])

    def test_scan_gives_pages_in_the_order_pushed(self, store: Store) -> None:
        ids = [str(n) for n in range(2500, 0, -1)]
        _push(store, *ids)
        _same((_listed(store), len(store.scan("todo", 0, 7))), (ids, 7))

    def test_large_jobs_come_a_few_at_a_time(self, store: Store) -> None:
        payload = f'[["{"x" * PAGE_BYTES}"],{{}}]'
        store.push([NewJob(each, "t", "q", payload) for each in "ab"])
        _same([record.payload == payload for record in store.scan(None, 0, 10)], [True])
        _same((_claim(store), _claim(store)), (["a"], ["b"]))

    def test_a_claim_takes_the_oldest_jobs_of_its_queue_and_names(self, store: Store) -> None:
        for job_id, name, queue in map(str.split, ["a t q", "b x q", "c u q", "d t o", "e t q", "f u q"]):
            _push(store, job_id, name=name, queue=queue)
        _same(_claim(store, 3, names=["u", "t"]), ["a", "c", "e"])
        _same(_claim(store, names=["u", "t"]), ["f"])

    def test_a_claim_returns_the_job_as_it_is_stored(self, store: Store) -> None:
        _push(store, "a")
        store.renew("r", "", 60)
        [record] = store.claim("r", "q", ["t"], 1, 0)
        _same(record, _one(store, "a"))
        _same((record.state, record.attempts, record.runner, bool(record.started)), ("running", 1, "r", True))
        _same((store.renew("r", "", 60), store.renew("other", "", 60)), ({"a"}, set()))

    def test_a_claim_needs_a_lease(self, store: Store) -> None:
        _push(store, "a")
        _same(store.claim("r", "q", ["t"], 1, 0), [])

    def test_each_job_is_claimed_once_under_contention(self, store: Store) -> None:
        def drain(runner: str) -> list[str]:
            mine, own = [], pickle.loads(pickle.dumps(store))
            while batch := _claim(own, 3, runner):
                mine += batch
            own.close()
            return mine

        ids = [str(n) for n in range(300)]
        _push(store, *ids)
        with ThreadPoolExecutor(4) as threads:
            _same(sorted(each for mine in threads.map(drain, "abcd") for each in mine), sorted(ids))

    def test_finish_records_each_outcome(self, store: Store) -> None:
        _push(store, *"abc")
        _claim(store)
        outcomes = [
            Outcome("a", "done", "1"),
            Outcome("b", "retry", "2", "later", 60),
            Outcome("c", "fail", None, "é\n\0"),
        ]
        _same(store.finish("r", outcomes), set())
        for outcome in outcomes:
            record = _one(store, outcome.id)
            _same((record.state, record.result, record.error), outcome[1:4])
            _same((record.failures, record.runner, bool(record.ended)), (outcome.id != "a", None, True))

    def test_a_job_keeps_its_basis_and_its_last_attempts_receipt(self, store: Store) -> None:
        store.push([NewJob("a", "t", "q", "[[],{}]", basis="00ff"), NewJob("b", "t", "q", "[[],{}]")])
        _claim(store)
        store.finish("r", [Outcome("a", "done", "1", receipt='{"a": 1}'), Outcome("b", "done", "1")])
        _same([_one(store, each)[-2:] for each in "ab"], [("00ff", '{"a": 1}'), (None, None)])
        store.move(["a"], ["done"], "todo")
        _same([record[-2:] for record in store.claim("r", "q", ["t"], 1, 0)], [("00ff", None)])
        _same(_one(store, "a")[-2:], ("00ff", None))

    def test_a_job_that_is_given_back_keeps_its_place_and_its_attempt(self, store: Store) -> None:
        _push(store, "a", "b")
        _claim(store, 1)
        store.finish("r", [Outcome("a", "todo")])
        _same((_one(store, "a").attempts, _claim(store)), (0, ["a", "b"]))

    def test_only_the_holder_can_finish_a_job(self, store: Store) -> None:
        _push(store, "a")
        _claim(store, runner="old")
        store.dismiss("old")
        _claim(store, runner="new")
        _same(store.finish("old", [Outcome("a", "fail"), Outcome("gone", "done")]), {"a", "gone"})
        _same(store.finish("new", [Outcome("a", "done", "1")]), set())
        _same(store.finish("new", [Outcome("a", "done", "2")]), {"a"})
        _same(_one(store, "a").result, "1")

    def test_delays_and_retries_wait_for_their_time(self, store: Store) -> None:
        _push(store, "retry")
        _claim(store)
        store.finish("r", [Outcome("retry", "retry", None, "failed", _SOON)])
        _push(store, "delayed", delay=_SOON)
        _push(store, "far", delay=60)
        _same((_one(store, "delayed").state, _claim(store)), ("todo", []))
        time.sleep(_SOON + 0.01)
        _same((store.survey().due_in or 0) <= 0, True)
        store.tick()
        _same(_claim(store), ["retry", "delayed"])
        _same(30 < (store.survey().due_in or 0) <= 60, True)
        store.finish("r", [Outcome("retry", "done")])
        _same((_one(store, "retry").attempts, _one(store, "retry").error), (2, None))

    def test_only_transient_done_jobs_are_removed_in_time(self, store: Store) -> None:
        store.push([NewJob(each, "t", "q", "[[],{}]", 0, each != "named") for each in ["named", *"abcd"]])
        _claim(store)
        store.finish("r", [Outcome(each, "done", wait=0) for each in ["named", "a", "d"]])
        store.finish("r", [Outcome("b", "done", wait=60), Outcome("c", "fail", wait=0)])
        store.move(["d"], ["done"], "todo")
        time.sleep(0.01)
        store.tick()
        _same((_listed(store), sum(store.survey().counts.values())), (["named", "b", "c", "d"], 4))

    def test_move_touches_only_jobs_in_a_source_state(self, store: Store) -> None:
        _one_in_each_state(store)
        _same(store.move([*STATES, "gone"], ["todo", "retry", "hold"], "hold", "why"), 3)
        _same([_one(store, each).error for each in _listed(store, "hold")], ["why"] * 3)
        _same((_claim(store), store.survey().due_in), ([], None))
        _same(store.move(STATES, ["hold", "fail"], "todo"), 4)
        record = _one(store, "fail")
        _same((record.attempts, record.failures, record.error), (1, 0, None))
        _same(_claim(store), ["retry", "fail", "todo", "hold"])

    def test_a_lease_lapses_unless_it_is_renewed(self, store: Store) -> None:
        store.renew("a", "first", 0.01)
        store.renew("b", "first", 0.01)
        store.renew("b", "second", 60)
        time.sleep(0.03)
        found = sorted(lease._replace(ends=0) for lease in store.leases())
        _same(found, [Lease("a", "first", 0, True), Lease("b", "second", 0, False)])
        store.dismiss("a")
        _same([lease.runner for lease in store.leases()], ["b"])

    def test_a_job_fails_at_the_limit_of_deaths(self, store: Store) -> None:
        _push(store, "a")
        for death in range(1, MAX_DEATHS + 1):
            _same(_claim(store), ["a"])
            _same(store.dismiss("r"), {"a"} if death == MAX_DEATHS else set())
        record = _one(store, "a")
        _same((record.state, record.error, record.deaths, record.runner), ("fail", DIED, MAX_DEATHS, None))
        store.move(["a"], ["fail"], "todo")
        _same(_one(store, "a").deaths, 0)

    def test_the_jobs_of_a_dead_runner_are_claimed_singly(self, store: Store) -> None:
        _push(store, *"abcde")
        _claim(store, 1, "alive")
        _claim(store, 2, "dead")
        store.finish("alive", [Outcome("a", "todo")])
        store.dismiss("dead")
        _same([_claim(store) for _ in range(4)], [["a"], ["b"], ["c"], ["d", "e"]])

    def test_a_claim_passes_over_jobs_with_too_many_deaths(self, store: Store) -> None:
        _push(store, *"abc")
        _claim(store, 2, "dead")
        store.dismiss("dead")
        _same((_claim(store, 1, deaths=0), _claim(store, 1, deaths=1)), (["c"], ["a"]))

    def test_values_are_any_bytes_and_change_only_from_the_expected_one(self, store: Store) -> None:
        every = bytes(range(256))
        _same((store.swap(every, None, b""), store.swap(every, None, b"x")), (True, False))
        _same((store.value(every), store.value(b"other")), (b"", None))
        _same((store.swap(every, b"x", None), store.swap(every, b"", every)), (False, True))
        _same((store.value(every), store.swap(every, every, None), store.value(every)), (every, True, None))

    def test_swaps_are_atomic_under_contention(self, store: Store) -> None:
        def add_one(_: int) -> None:
            while not store.swap(b"n", old := store.value(b"n"), b"%d" % (int(old or 0) + 1)):
                pass

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(add_one, range(100)))
        _same(store.value(b"n"), b"100")

    def test_the_lock_stops_claims_and_not_finishes(self, store: Store) -> None:
        _push(store, "a", "b")
        _claim(store, 1)
        store.swap(LOCK, None, b"why")
        _same((store.survey().lock, _claim(store)), (b"why", []))
        _same(store.finish("r", [Outcome("a", "done")]), set())
        store.swap(LOCK, b"why", None)
        _same(_claim(store), ["b"])

    def test_wait_ends_when_there_is_more_to_claim(self, store: Store) -> None:
        other = pickle.loads(pickle.dumps(store))
        token = store.wait(None, 60)
        _same(store.wait(token, 0.01), token)
        for change in (
            lambda: _push(store, "own"),
            lambda: _push(other, "a"),
            lambda: _claim(other) and other.finish("r", [Outcome("a", "todo")]),
            lambda: other.dismiss("r"),
            lambda: other.swap(LOCK, None, b"x") and other.swap(LOCK, b"x", None),
        ):
            with ThreadPoolExecutor(1) as thread:
                waiting = thread.submit(store.wait, token, 5)
                change()
                _same(waiting.result() != token, True)
            token = store.wait(None, 0)
        other.close()

    def test_a_store_works_after_close_and_in_a_forked_child(self, store: Store) -> None:
        _push(store, "before")
        store.close()
        _push(store, "after")
        if (child := os.fork()) == 0:
            try:
                _push(store, "child")
                store.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        _push(store, "parent")
        _same(_listed(store), ["before", "after", "child", "parent"])
