"""Objects whose state lies in an unusual place, or whose pickles would not equal them, give the plain call's answer."""

import collections
import decimal
import functools
import gc
import itertools
import os
import sqlite3
import string
import struct
import sys
import threading
import typing
from unittest import mock

import numpy as np
import pytest
import wrapt

from mpqueue._state.following.update import Update
from mpqueue._state.libraries.objects import describe_handle
from mpqueue._state.looking.look import Look
from tests import jobs
from tests.programs import Platform, on_both_platforms

STATE = RATE = None


@pytest.fixture
def platform():
    return Platform(robust=True, fork=True)


@pytest.fixture(autouse=True)
def script():
    yield
    globals().update(STATE=None, RATE=None)


class Fitted:
    def __init__(self):
        self._coef_ = 1


class Node:
    def __init__(self, name):
        self.name, self.next = name, set()

    def __hash__(self):
        return hash(self.name)


def join(nodes):
    nodes[0].next.add(nodes[1]), nodes[1].next.add(nodes[0])


class Doubling:
    __slots__ = ("value",)

    def __setattr__(self, name, value):
        object.__setattr__(self, name, 2 * value)


class Formatter(string.Formatter):
    def __init__(self):
        self._cache, self._id = {}, 1


class Money(decimal.Decimal):
    currency = "EUR"


class Tree(collections.defaultdict):
    def __init__(self):
        super().__init__(Tree)


class Tally(collections.Counter):
    title = None


class Doubled(collections.namedtuple("Doubled", "value")):
    def __new__(cls, value):
        return super().__new__(cls, 2 * value)


AUTO = (None, None)


def scaled(value):
    return value, RATE


def tag(obj):
    obj.tag = 1


def set_rate(_):
    globals()["RATE"] = 2


@wrapt.decorator
def passed_on(function, _, args, kwargs):
    return function(*args, **kwargs)


# How to make an object, how to edit it, and a job that reads it.
EDITS = {
    "underscores": (Fitted, lambda each: setattr(each, "_coef_", 2), lambda: STATE._coef_),
    "cycle of keys": (lambda: [Node(1), Node(2)], join, lambda: [len(each.next) for each in STATE]),
    "guarded slot": (
        lambda: [Doubling()],
        lambda each: setattr(each[0], "value", 1),
        lambda: getattr(STATE[0], "value", None),
    ),
    "subclass's cache": (Formatter, lambda each: each._cache.update(a=1), lambda: STATE._cache),
    "subclass's id": (Formatter, lambda each: setattr(each, "_id", 2), lambda: STATE._id),
    "value's attribute": (Money, lambda each: setattr(each, "currency", "USD"), lambda: STATE.currency),
    "dict's constructor": (Tree, lambda each: each["a"]["b"], lambda: [*STATE]),
    "counter's attribute": (Tally, lambda each: setattr(each, "title", "a"), lambda: STATE.title),
    "tuple's constructor": (list, lambda each: each.append(Doubled(1)), lambda: [*map(tuple, STATE)]),
    "tuple as a sentinel": (list, lambda each: each.append(AUTO), lambda: [each is AUTO for each in STATE]),
    "native proxy": (lambda: wrapt.ObjectProxy([1]), lambda each: each.append(2), lambda: list(STATE)),
    "native decorator": (lambda: passed_on(scaled), set_rate, lambda: STATE(1)),
    "ufunc": (lambda: np.frompyfunc(scaled, 1, 1), set_rate, lambda: STATE(1)),
    "partial's attribute": (lambda: functools.partial(max), tag, lambda: getattr(STATE, "tag", None)),
    "ordered dict's attribute": (collections.OrderedDict, tag, lambda: getattr(STATE, "tag", None)),
    "fill value": (
        lambda: np.ma.masked_array([1.0, 2.0], [0, 1]),
        lambda each: each.set_fill_value(7),
        lambda: STATE.filled().tolist(),
    ),
    "bound of a deque": (collections.deque, lambda each: each.__init__((), 3), lambda: STATE.maxlen),
    "counter": (itertools.count, next, lambda: repr(STATE)),
}


@pytest.mark.parametrize(("make", "edit", "job"), EDITS.values(), ids=EDITS)
def test_an_edit_is_seen(make_pool, make, edit, job):
    global STATE
    pool, STATE = make_pool(1), make()
    before = pool.submit(job).result()
    edit(STATE)
    assert pool.submit(job).result() == job() != before


@pytest.mark.parametrize(
    "values",
    [
        (str.upper, bytes.upper),
        (int.__neg__, float.__neg__),
        (typing.Sequence[int], typing.Sequence[str], typing.Iterable[str]),
        (typing.Sequence, typing.Iterable, typing.Final, typing.ClassVar),
        (typing.Literal[1], typing.Literal[True]),
        (typing.Annotated[int, "a"], typing.Annotated[int, "b"]),
        (typing.Sequence["Node"], typing.Sequence["Tree"], typing.Sequence[Node], typing.Sequence[Tree]),
    ],
    ids=str,
)
def test_constants_that_look_alike_are_told_apart(make_pool, values):
    global STATE
    pool, job = make_pool(1), lambda: repr(STATE)
    for value in values:
        STATE = value
        assert pool.submit(job).result() == job()


@pytest.mark.parametrize("dtype", ["i1", "f4", "f2", "c8", "U3", "O", "M8[s]", "i4,f4"])
def test_to_ask_for_a_fill_value_is_no_edit(dtype):
    array = np.ma.zeros(3, dtype)
    before = Look(array).digest
    assert array.fill_value is not None and Look(array).digest == before


def database(value):
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t as select ?", [value])
    return connection


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a database can be serialized from 3.11 on")
def test_databases_in_memory_differ_by_their_contents():
    one, other = database(1), database(2)
    assert describe_handle(one) != describe_handle(other)
    one.close(), other.close()


def test_a_new_table_in_memory_is_an_edit():
    digest = Look(connection := database(1)).digest
    connection.execute("create table other(x)")
    assert Look(connection).digest != digest
    connection.close()


def test_a_native_object_that_takes_the_address_of_another_is_told_from_it(make_pool):
    global STATE
    pool, job = make_pool(1), lambda: STATE.size
    for code in "bhiq":
        STATE = None
        STATE = struct.Struct(code)
        assert pool.submit(job).result() == job()


def test_so_is_a_file_that_no_job_has_reached_before(make_pool, tmp_path):
    global STATE
    pool, STATE = make_pool(1), open(tmp_path / "a", "wb", 0)  # noqa: SIM115
    pool.start(), STATE.close()
    name, STATE = str(tmp_path / "b"), None
    with open(name, "wb", 0) as STATE:
        assert pool.submit(lambda: STATE.name).result() == name


def test_the_end_of_a_patch_of_a_builtin_is_seen(make_pool):
    pool, job = make_pool(1), lambda: type(input).__name__
    with mock.patch("builtins.input"):
        assert pool.submit(job).result() == "MagicMock"
    assert pool.submit(job).result() == job()


class Base:
    def apply(self):
        return self.scale

    def offset(self):
        return self.shift


class App(Base):
    def apply(self):
        return super().apply(), super().offset()

    def offset(self):
        return None


def test_super_reaches_only_what_the_bases_use(make_pool):
    global STATE
    pool, STATE = make_pool(1), App()
    for STATE.scale, STATE.shift in (1, 2), (3, 2), (3, 4):
        STATE.rows = (row for row in ())
        assert pool.submit(lambda: STATE.apply()).result() == STATE.apply()
    assert pool.stats().restarts == 0


@pytest.mark.parametrize(("make", "add"), [(set, set.add), (collections.deque, collections.deque.append)])
def test_a_look_bears_another_threads_edits_of_a_set_or_a_deque(make, add):
    members, stop = type("Members", (make,), {})(), threading.Event()

    def churn():
        while not stop.is_set():
            members.clear() if members else add(members, 1)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    (thread := threading.Thread(target=churn)).start()
    try:
        digests = set()
        jobs.eventually(lambda: digests.update(Look(members).digest for _ in range(2000)) or len(digests) > 1)
        assert len(digests) == 2
    finally:
        stop.set(), thread.join(), sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    "edit",
    [
        lambda record: record["box"].append(0),
        lambda record: record.update(size=record.pop("shape")),
        lambda record: record.update(shape=[*record["shape"]]),
        lambda record: record.update(box=record["box"][:]),
    ],
)
def test_an_edit_of_one_among_many_records_is_noticed(edit):
    records = [{"box": [n], "shape": (n, n)} for n in range(200)]
    look = Look(records)
    assert Look(records).digest == look.digest and {id(each["box"]) for each in records} <= look.parts
    edit(records[70])
    assert Look(records).digest != look.digest


class Folder:
    def __del__(self):
        jobs.note(self.log, os.getpid())


@functools.cache
def folder_of(log):
    made = Folder()
    made.log, made.rate = log, RATE
    return made


def test_a_worker_does_not_finalise_what_it_clears_from_an_inherited_cache(make_pool, tmp_path, monkeypatch):
    monkeypatch.setattr("mpqueue._state.holdings._MOST_OBJECTS", 0)  # The survey would keep it by chance.
    pool, folder = make_pool(1), folder_of(log := str(tmp_path / "finalised"))
    assert pool.submit(lambda: folder_of(log).rate).result() is None
    set_rate(None)
    assert pool.submit(lambda: folder_of(log).rate).result() == 2
    del folder
    folder_of.cache_clear()
    assert jobs.notes(log) == [str(os.getpid())]


class Hooked:
    def __getstate__(self):
        return vars(self)


def test_many_instances_that_need_a_whole_copy_take_one_more_pass(make_pool):
    global STATE
    STATE = Fitted()
    vars(STATE).update({f"part{n}": Hooked() for n in range(20)})
    pool, job = make_pool(1, initializer=int), lambda: [*map(type, vars(STATE).values())]
    pool.submit(job).result()
    vars(STATE).update({f"part{n}": Hooked() for n in range(20)})
    with (
        mock.patch.object(Update, "run", autospec=True, side_effect=Update.run) as run,
        pytest.warns(RuntimeWarning, match="Hooked"),
    ):
        assert pool.submit(job).result() == job()
    assert run.call_count == 2


@on_both_platforms
@pytest.mark.filterwarnings("ignore:mpqueue.*could not restart")
def test_a_copy_is_spared_also_after_its_class_has_got_another_finaliser(make_pool, tmp_path, monkeypatch):
    global STATE
    pool, log = make_pool(1, initializer=int), str(tmp_path / "finalised")
    pool.start()
    STATE = Folder()
    STATE.log = log
    assert pool.submit(lambda: id(STATE) and gc.collect() >= 0).result()
    monkeypatch.setattr(Folder, "__del__", lambda self: jobs.note(self.log, os.getpid()))
    assert pool.submit(lambda: id(STATE) and gc.collect() >= 0).result()
    STATE = None
    assert pool.submit(lambda: id(STATE) and gc.collect() >= 0).result()
    assert jobs.notes(log) == [str(os.getpid())]


@on_both_platforms
def test_a_new_class_with_a_cached_property_needs_no_new_workers(make_pool):
    global STATE
    pool = make_pool(1)
    pool.start()

    class Model:
        @functools.cached_property
        def table(self):
            return [1]

    STATE = Model
    assert pool.submit(lambda: STATE().table).result() == [1]
    assert pool.stats().restarts == 0
