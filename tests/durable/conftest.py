import contextlib

import pytest

import mpqueue
from tests.durable.support import cached_bytecode, location, spawn  # noqa: F401


@pytest.fixture
def make_queue(location):  # noqa: F811
    """Make queues on one store of each kind, and close them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(mpqueue.JobQueue(location, **settings))


@pytest.fixture
def jobs(make_queue):
    return make_queue(backoff=0.01)


@pytest.fixture
def memory():
    with mpqueue.JobQueue(":memory:", backoff=0.01) as jobs:
        yield jobs
    del jobs._store._folder  # pytest holds a fixture's value until after the check for leaks
