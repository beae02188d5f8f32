import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpqueue
from mpqueue._policy.attempts import Attempts, Verdict
from mpqueue._policy.batching import BatchSizer
from mpqueue._policy.breaker import CircuitBreaker
from mpqueue._policy.redaction import MASK, redactor
from mpqueue._policy.retry import JITTER, LONGEST_DELAY, Retry
from mpqueue._policy.weights import pick

weights = st.lists(st.integers(1, 9), min_size=1, max_size=5)


@given(weights)
def test_each_round_gives_every_queue_its_weight(weights):
    credits, everyone = [0] * len(weights), range(len(weights))
    for _ in range(3):
        turns = collections.Counter(pick(weights, credits, everyone) for _ in range(sum(weights)))
        assert [turns[queue] for queue in everyone] == weights


@given(weights, st.data())
def test_a_ready_queue_is_never_starved(weights, data):
    credits, waited = [0] * len(weights), 0
    for others in data.draw(st.lists(st.sets(st.integers(0, len(weights) - 1)), max_size=150)):
        ready = sorted(others | {0})
        chosen = pick(weights, credits, ready)
        waited = 0 if chosen == 0 else waited + 1
        assert chosen in ready and waited <= 2 * sum(weights)


def test_turns_are_spread():
    credits = [0, 0, 0]
    assert [pick([5, 1, 1], credits, [0, 1, 2]) for _ in range(7)] == [0, 0, 1, 0, 2, 0, 0]


@given(st.floats(0, 1e4), st.integers(1, 5000), st.floats(0, 1))
def test_delays_double_up_to_a_cap_with_bounded_jitter(backoff, attempt, chance):
    retry = Retry(backoff=backoff)
    plain = retry.delay(attempt, 0)
    assert retry.delay(1, 0) == backoff
    assert plain <= retry.delay(attempt, chance) <= plain * (1 + JITTER)
    assert plain <= retry.delay(attempt + 1, 0) <= min(2 * plain, max(backoff, LONGEST_DELAY))
    assert retry.delay(2, 0) == min(2 * backoff, max(backoff, LONGEST_DELAY))


@given(st.integers(0, 5), st.integers(1, 8))
def test_what_is_retried(retries, attempt):
    retry = Retry.checked(retries, OSError, 0)
    for error in FileNotFoundError(), mpqueue.WorkerCrashed(""), mpqueue.JobTimeout():
        assert retry.allows(error, attempt) == (attempt <= retries)
    assert not retry.allows(ValueError(), attempt)
    assert not Retry(retries).allows(mpqueue.JobKilled(), attempt)


@given(st.integers(1, 4), st.lists(st.tuples(st.booleans(), st.integers(0, 8)), max_size=60))
def test_the_breaker_follows_its_model(failures, history):
    attempts = Attempts(CircuitBreaker(failures, window=10, cooldown=5))
    now, streak, opened = 0, [], None
    for succeeds, pause in history:
        now += pause
        verdict = attempts.verdict("f", now)
        assert attempts.admit("f", "job", now) == (verdict is not Verdict.REFUSE) and attempts.admit(
            "other", 0, now
        )
        if opened is None:
            assert verdict is Verdict.PASS
            streak = [] if succeeds else [*streak, now][-failures:]
            if len(streak) == failures and now - streak[0] <= 10:
                streak, opened = [], now
        elif now < opened + 5:
            assert verdict is Verdict.REFUSE
            continue
        else:
            assert verdict is Verdict.PROBE and not attempts.admit("f", "another", now + 100)
            opened = None if succeeds else now
        attempts.conclude("f", "job", None if succeeds else OSError(), 1, Retry(), now)


def test_a_straggler_does_not_close_the_breaker_and_a_lost_probe_does_not_jam_it():
    attempts = Attempts(CircuitBreaker(1, cooldown=5))
    attempts.conclude("f", 1, OSError(), 1, Retry(), 0)
    attempts.conclude("f", 2, None, 1, Retry(), 1)
    assert not attempts.admit("f", 3, 2)
    assert attempts.admit("f", 4, 6) and not attempts.admit("f", 5, 6)
    attempts.abandon("f", 4)
    assert attempts.admit("f", 5, 7)


@given(st.lists(st.floats(1e-9, 10), min_size=1, max_size=30))
def test_batches_grow_gently_and_never_pass_the_target(costs):
    sizer = BatchSizer(0.01, 1000)
    for cost in costs:
        before = sizer.size
        sizer.observe(before, before * cost)
        assert 1 <= sizer.size <= min(4 * before, 1000)
        assert sizer.size == 1 or sizer.size * cost <= 0.0100001


def test_batches_start_again_at_one_item_after_one_that_ran_far_too_long():
    sizer = BatchSizer(0.01, 1000)
    sizer.observe(100, 0.005)
    sizer.observe(100, 0.03)
    assert sizer.size == 1


def test_the_last_batches_shrink_but_stay_worth_sending():
    sizer = BatchSizer(0.01, 160)
    sizer.observe(100, 0.001)
    assert [sizer.size_for(unsent, 2) for unsent in (10_000, 400, 4)] == [160, 100, 10]


@pytest.mark.parametrize(("seconds", "size"), [(1e-6, 16), (50e-6, 8), (1e-3, 4)])
def test_a_short_map_is_shared_out_unless_that_takes_longer_than_its_items(seconds, size):
    sizer = BatchSizer(0.01, 4096)
    for _ in range(8):
        sizer.observe(16, 16 * seconds)
    assert int(min(16, sizer.size_for(16, 2, 16))) == size


nested = st.recursive(
    st.integers() | st.just({"password": "secret"}),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=10,
)


@given(nested)
def test_named_keys_are_masked_at_any_depth_and_nothing_else_is(value):
    args, kwargs = redactor({"password"})((value,), {"password": "secret", "other": value})
    assert repr((args, kwargs)) == repr(((value,), {"password": "secret", "other": value})).replace(
        "secret", MASK
    )


def test_redaction_that_fails_shows_nothing():
    loop = []
    loop.append(loop)
    for redact, value in itertools.product([{"password"}, lambda args, kwargs: 1 / 0, True], [loop]):
        assert redactor(redact)((value,), {"key": 1}) == ((MASK,), {"key": MASK})


@pytest.mark.parametrize(
    "make",
    [
        lambda: CircuitBreaker(0),
        lambda: CircuitBreaker(cooldown=-1),
        lambda: mpqueue.validators.match("("),
        lambda: mpqueue.validators.allow(["a"]),
        lambda: mpqueue.validators.max_args(-1),
        lambda: mpqueue.validators.max_payload("1 MB"),
    ],
)
def test_a_wrong_policy_is_refused_when_it_is_made(make):
    with pytest.raises((TypeError, ValueError), match="got"):
        make()
