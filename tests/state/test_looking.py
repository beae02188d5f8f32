"""A look notices every edit, and no mere use. It runs none of the user's code, and keeps nothing alive."""

# The kinds of object are a table, one row to a line.
# ruff: noqa: E501

import abc
import collections
import contextvars
import copy
import datetime
import decimal
import functools
import io
import logging
import pathlib
import re
import sqlite3
import threading
import time
import weakref

import numpy as np
import pandas as pd
import pyarrow
import pytest
import scipy.sparse
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier

from mpqueue._state.looking.look import AFFORDABLE, Look
from mpqueue._state.looking.probe import check_of
from tests import jobs

X, Y = np.arange(40.0).reshape(20, 2), np.arange(20) % 2


def frame():
    columns = {"n": np.arange(9), "x": 0.5, "word": "a", "kind": pd.Categorical(["b"] * 9), "any": [[0]] * 9}
    return pd.DataFrame(columns, index=pd.date_range("2020", periods=9))


def use_frame(table):
    table.n.sum(), table.loc["2020-01-03"], table.groupby("word").size(), repr(table), table.describe()
    table.index.is_unique, table.kind.cat.codes, table.iloc[2:4], table.query("n > 2"), table.to_numpy()


def variable():
    (made := contextvars.ContextVar("rate")).set(1)
    return made


def read_only():
    (array := np.arange(100_000)).flags.writeable = False
    return array


class Noted(np.ndarray):
    pass


Point = collections.namedtuple("Point", "x tags")

# How to make an object, how to use it, and how to edit it.
KINDS = {
    "frame": (frame, use_frame, lambda each: each.iloc.__setitem__((3, 0), -1)),
    "frame's text": (frame, copy.deepcopy, lambda each: each.iloc.__setitem__((3, 2), "z")),
    "frame's objects": (frame, repr, lambda each: each["any"].iloc[0].append(1)),
    "frame's names": (frame, use_frame, lambda each: setattr(each, "columns", [*"abcde"])),
    "series": (lambda: frame().n, lambda each: each["2020-01-02"], lambda each: setattr(each, "name", "m")),
    "model": (lambda: LinearRegression().fit(X, Y), lambda each: each.predict(X), lambda each: each.fit(X, -Y)),
    "forest": (
        lambda: RandomForestClassifier(3).fit(X, Y),
        lambda each: (each.predict(X), each.feature_importances_),
        lambda each: each.estimators_[1].tree_.threshold.fill(9),
    ),
    "neighbours": (lambda: KNeighborsClassifier(algorithm="kd_tree").fit(X, Y), lambda each: each.predict(X), lambda each: each.fit(-X, Y)),
    "sparse": (lambda: scipy.sparse.csr_matrix(X), lambda each: (each @ X.T, each.sum(0), each[2]), lambda each: each.data.fill(1)),
    "masked": (lambda: np.ma.masked_array(X.copy(), False), lambda each: (each.sum(), repr(each)), lambda each: each.mask.fill(True)),
    "subclass": (lambda: X.copy().view(Noted), np.sum, lambda each: setattr(each, "note", 1)),
    "records": (lambda: np.zeros(3, "i1, f8, O"), repr, lambda each: each["f2"].fill("a")),
    "read-only": (lambda: [read_only()], repr, lambda each: each.append(each.pop() + 1)),
    "arrow": (lambda: [pyarrow.table({"a": [1]})], lambda each: each[0].to_pandas(), lambda each: each.append(each.pop()[:0])),
    "image": (lambda: Image.new("P", (9, 9)), lambda each: each.resize((3, 3)), lambda each: each.putpixel((1, 1), 7)),
    "bytes": (lambda: io.BytesIO(b"ab"), io.BytesIO.getvalue, lambda each: each.write(b"c")),
    "path": (lambda: [pathlib.Path("a/b")], lambda each: (hash(each[0]), each[0].parts), lambda each: each.append(each.pop() / "c")),
    "logger": (lambda: [logging.getLogger("a")], lambda each: each[0].isEnabledFor(7), lambda each: each.append(each.pop().getChild("b"))),
    "values": (lambda: [decimal.Decimal(1), datetime.date.min, re.compile("a")], repr, lambda each: each.append(each.pop(0) + 1)),
    "keys": (lambda: {"a": 1}, repr, lambda each: each.update(b=each.pop("a"))),
    "equal number": (lambda: [1], repr, lambda each: each.append(float(each.pop()))),
    "moved item": (lambda: [[1], []], repr, lambda each: each[1].append(each[0].pop())),
    "order": (lambda: collections.OrderedDict(a=1, b=1), vars, lambda each: each.move_to_end("a")),
    "factory": (lambda: collections.defaultdict(int), repr, lambda each: setattr(each, "default_factory", str)),
    "named tuple": (lambda: Point(1, []), repr, lambda each: each.tags.append(1)),
    "partial": (lambda: functools.partial(max, key=abs), vars, lambda each: each.keywords.clear()),
    "context": (variable, repr, lambda each: each.set(2)),
    "local": (threading.local, vars, lambda each: setattr(each, "rate", 1)),
    "event": (threading.Event, lambda each: each.wait(0), threading.Event.set),
    "error": (lambda: KeyError([]), repr, lambda each: each.args[0].append(1)),
    "generator": (lambda: [np.random.default_rng(1)], lambda each: each[0].random(), lambda each: each.append(each.pop().bit_generator)),
}  # fmt: skip


@pytest.mark.parametrize(("make", "use", "edit"), KINDS.values(), ids=KINDS)
def test_an_edit_is_noticed_and_a_use_is_not(make, use, edit):
    value = make()
    digest, check = Look(value).digest, check_of(value)
    assert check(value)
    use(value)
    assert Look(value).digest == digest
    edit(value)
    assert Look(value).digest != digest and not check(value)


def test_only_new_rows_in_memory_change_a_connection(tmp_path):
    for place in ":memory:", tmp_path / "rows.db":
        connection = sqlite3.connect(place)
        connection.execute("create table t(x)")
        digest = Look(connection).digest
        connection.execute("select * from t").fetchall()
        assert Look(connection).digest == digest
        connection.execute("insert into t values (1)")
        assert (Look(connection).digest != digest) == (place == ":memory:")
        connection.close()


def test_no_code_of_the_users_runs():
    ran = []

    def spy(name):
        return lambda *args, **kwargs: ran.append(name)

    hooks = "getattr getstate reduce reduce_ex iter len eq repr bool contains getitem fspath".split()  # noqa: SIM905
    body = {f"__{name}__": spy(name) for name in hooks} | {
        name: spy(name) for name in ("items", "keys", "values")
    }
    body |= {
        "__class__": property(spy("class")),
        "__dict__": property(spy("dict")),
        "lazy": property(spy("lazy")),
    }
    meta = type("Meta", (abc.ABCMeta,), {"__subclasscheck__": spy("metaclass")})
    bases = (
        object,
        dict,
        list,
        set,
        tuple,
        str,
        int,
        bytearray,
        collections.OrderedDict,
        LinearRegression,
        Exception,
    )
    values = [base.__new__(meta("Spy", (base,), body)) for base in bases] + [
        X.view(meta("Spy", (np.ndarray,), body))
    ]
    ran.clear()
    assert check_of(values)(values) and Look(values).names() and not ran


def test_a_lazy_image_stays_unloaded(tmp_path):
    Image.new("RGB", (80, 80)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as photo:
        assert check_of(photo)(photo) and Look(photo).is_complete
        photo.draft("RGB", (10, 10))
        assert photo.size == (10, 10)


def test_a_large_container_is_only_sampled_and_a_read_only_array_never_hashed():
    look = Look([[n] for n in range(300_000)], AFFORDABLE)
    assert not look.is_complete and len(look.parts) <= 1001
    assert Look(read_only()[::2]).nbytes < 10_000 < Look(read_only().copy()[::2]).nbytes


def test_a_look_bears_another_threads_edits():
    table, stop = {n: [n] for n in range(300)}, threading.Event()

    def churn():
        while not stop.is_set():
            table[object()] = table.pop(next(iter(table)))
            time.sleep(0)

    (thread := threading.Thread(target=churn)).start()
    try:
        digests = set()
        jobs.eventually(lambda: digests.update(Look(table).digest for _ in range(100)) or len(digests) > 1)
    finally:
        stop.set(), thread.join()


class Holder:
    pass


HELD = None


def read_held(_=None):
    return len(vars(HELD)) if isinstance(HELD, Holder) else len(HELD)


def in_attribute(part):
    (holder := Holder()).part = [part]
    return holder


@pytest.mark.parametrize("wrap", [lambda part: [part], lambda part: {"a": [part] * 5000}, in_attribute])
@pytest.mark.parametrize("make", [Holder, lambda: np.ones(3), threading.Event])
def test_what_the_program_drops_is_gone_at_once(make_pool, wrap, make):
    global HELD
    pool, HELD = make_pool(1), wrap(part := make())
    if isinstance(part, threading.Event) and pool._engine.settings.start_method != "fork":
        pytest.skip("only a fork has it")
    assert pool.submit(read_held).result() == next(pool.map(read_held, [0])) == 1
    watched, part, HELD = weakref.ref(part), None, None
    assert watched() is None
