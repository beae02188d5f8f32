"""However a program edits its objects, a job gives what the plain call gives, or the user is told."""

import contextlib
import gc
import os
import pickle
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpqueue
from tests import jobs
from tests.programs import EXHAUSTIVE
from tests.state import awkward

READERS = awkward.read_all, awkward.read_one, awkward.read_attribute


def seeded(test):
    return settings(max_examples=40 if EXHAUSTIVE else 10)(given(st.randoms(use_true_random=True))(test))


@pytest.fixture
def world(tmp_path, monkeypatch):
    """Gives a function that builds the globals anew. No process but this one may finalise any of them."""
    monkeypatch.setattr(awkward, "FINALISED", str(log := tmp_path / "finalised"))

    def build(chance, makers):
        awkward.A, awkward.B, awkward.C = (chance.choice(makers)() for _ in awkward.NAMES)
        for _ in range(8):
            awkward.edit(chance, makers)

    yield build
    awkward.A = awkward.B = awkward.C = None
    gc.collect()
    assert set(jobs.notes(log)) <= {str(os.getpid())}


@contextlib.contextmanager
def told():
    """Gives the warnings, apart from that about cost, which depends on the machine."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("ignore", ".*has taken")
        yield caught


def call(pool, chance, reader):
    """Returns a function that gives the result."""
    return pool.submit(reader).result if chance.random() < 0.7 else pool.map(reader, [0]).__next__


def test_a_pool_that_can_restart_is_always_right_and_says_nothing(world):
    @seeded
    def check(chance):
        world(chance, awkward.MAKERS)
        with told() as caught, mpqueue.Pool(2) as pool:
            for step in range(12):
                reader = chance.choice(READERS)
                assert call(pool, chance, reader)() == reader(), step
                for _ in range(chance.randrange(3)):
                    awkward.edit(chance, awkward.MAKERS)
        assert not [str(each.message) for each in caught]

    check()


def test_a_pool_that_cannot_restart_is_right_or_says_so(world):
    outcomes = []

    @seeded
    def check(chance):
        world(chance, awkward.MAKERS)
        with told() as caught, mpqueue.Pool(2, initializer=int) as pool:
            for step in range(12):
                reader = chance.choice(READERS)
                with contextlib.suppress(pickle.PickleError):
                    outcomes.append(call(pool, chance, reader)() == reader())
                    assert outcomes[-1] or caught, step
                awkward.edit(chance, awkward.MAKERS)

    check()
    assert sum(outcomes) > len(outcomes) / 2


def test_jobs_that_wait_and_overtake_each_see_the_plain_values_of_their_own_call(world, make_pool, tmp_path):
    gates = (jobs.Gate(tmp_path / f"gate-{number}") for number in range(1000))

    @seeded
    def check(chance):
        world(chance, awkward.PLAIN_MAKERS)
        with told(), make_pool(2, queues={"default": 1, "urgent": 100}) as pool:
            for _ in range(2):
                (gate := next(gates)).block(pool, 2)
                calls = []
                for _ in range(12):
                    view, reader = (
                        pool.options(queue=chance.choice(["default", "urgent"])),
                        chance.choice(READERS),
                    )
                    calls.append((call(view, chance, reader), reader()))
                    awkward.edit(chance, awkward.PLAIN_MAKERS)
                gate.open()
                assert [result() for result, _ in calls] == [expected for _, expected in calls]

    check()
