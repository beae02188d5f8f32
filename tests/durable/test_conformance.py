import contextlib

import pytest

from mpqueue.durable.conformance import StoreConformance
from mpqueue.durable.locations import open_store
from tests.durable.support import on_each_store


@on_each_store
class TestFileAndServer(StoreConformance):
    @pytest.fixture
    def store(self, location):
        with contextlib.closing(open_store(location)) as store:
            yield store


class TestMemory(StoreConformance):
    @pytest.fixture
    def store(self):
        with contextlib.closing(open_store(":memory:")) as store:
            yield store
        del store._folder  # pytest holds a fixture's value until after the check for leaks
