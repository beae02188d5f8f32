"""`share` keeps its argument's type, and jobs get the object as it is in the caller."""

import os
import time
from functools import partial
from pickle import PicklingError

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import mpqueue
from tests import jobs

ROWS = 100_000


def frame(rows=ROWS):
    words = np.array(["a", "bc", "def"], object)[np.arange(rows) % 3]
    columns = {
        "id": np.arange(rows) + 2**60,
        "price": np.arange(rows) / 2,
        "text": pd.array(words, "string[pyarrow]"),
        "object": pd.Series(words, dtype=object),
        "category": pd.Categorical(words),
        "nullable": pd.array(np.arange(rows), "Int64"),
        "time": pd.date_range("2020", periods=rows, freq="s", tz="UTC"),
    }
    return pd.DataFrame(columns).set_axis(np.arange(rows) ** 2)


def masked():
    return np.ma.masked_equal(np.tile([1, 2, -9999], ROWS), -9999)


def table():
    return pa.concat_tables([pa.table({"id": np.arange(ROWS), "text": ["a", None] * (ROWS // 2)})] * 2)


def same_masked(first, second):
    return (first.mask == second.mask).all() and first.mean() == second.mean() == 1.5


KINDS = {
    "masked": (masked, same_masked),
    "frame": (frame, pd.DataFrame.equals),
    "series": (lambda: frame()["text"], pd.Series.equals),
    "multi-index": (lambda: frame().set_index(["category", "id"]), pd.DataFrame.equals),
    "table": (table, lambda first, second: first.equals(second)),
    "sparse": (lambda: sparse.identity(ROWS, format="csr"), lambda first, second: not (first != second).nnz),
    "dict": (lambda: {"a": masked(), "n": 1}, lambda first, second: same_masked(first["a"], second["a"])),
    "records": (lambda: np.rec.fromarrays([np.arange(ROWS)], names="a"), np.array_equal),
}


@pytest.fixture
def pool():
    """Forked alone, since a fresh worker takes seconds to import the libraries."""
    with mpqueue.Pool(1) as pool:
        yield pool


class Model:
    def __init__(self):
        self.weights, self.labels = np.zeros(3), ["a"]

    def __setstate__(self, state):
        vars(self).update(state, serial=os.urandom(8))

    def describe(self):
        return self.weights.tolist(), self.labels


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_object_keeps_its_type_and_value_and_is_not_copied_for_jobs(kind):
    make, same = KINDS[kind]
    with mpqueue.Pool(1) as pool:
        shared = pool.share(original := make())
        assert pool._engine.caller_state.pack(shared, 0).size < 5000
        is_frame = isinstance(shared, pd.DataFrame)
        for part in (shared[name] for name in shared if name != "object") if is_frame else [shared]:
            assert len(pool._engine.caller_state.pack_whole(part)) < 5000
        returned = list(pool.map(jobs.echo, [shared, shared]))
    for each in shared, *returned:
        assert type(each) is type(original) and same(each, original)


@pytest.mark.parametrize("inline", [False, True])
def test_writes_to_buffers_and_masks_are_seen_by_all(inline):
    def write(data, values):
        data.iloc[1, 1] = -1
        values[0] = np.ma.masked

    pool = mpqueue.Pool(1, inline=inline)
    data, values = pool.share(frame(3)), pool.share(np.ma.array([1, 2]), dtype="f4")
    pool.submit(write, data, values).result()
    assert data.iloc[1, 1] == -1 and values.tolist() == [None, 2] and values.dtype == "f4"
    data.iloc[2, 1] = -2
    assert pool.submit(lambda data: data["price"].tolist(), data).result() == [0, -1, -2]
    pool.shutdown()


def test_a_column_of_python_objects_refuses_writes_that_others_would_not_see(pool):
    data = pool.share(frame(3))
    with pytest.raises(ValueError, match="read-only"):
        data.iloc[0, 3] = "new"
    with pytest.raises(ValueError, match="read-only"):
        pool.submit(lambda data: data.iloc.__setitem__((0, 3), "new"), data).result()


def test_an_object_is_loaded_once_in_a_worker_until_a_job_edits_it(pool):
    def edit(model):
        model.labels.append("job")
        return model

    model = pool.share(Model())
    loads = set()
    for weight in range(3):
        model.weights[0] = weight
        loads.add(pool.submit(lambda model: model.serial, model).result())
        assert pool.submit(model.describe).result() == model.describe()
    assert len(loads) == 1
    assert [each.labels for each in pool.map(edit, [model] * 200)] == [["a", "job"]] * 200
    assert np.shares_memory(pool.submit(edit, model).result().weights, model.weights)
    assert pool.submit(model.describe).result()[1] == model.labels == ["a"]


def test_jobs_see_a_shared_object_as_it_was_when_they_were_submitted(pool, gate):
    data = pool.share(frame(3)[["id"]])
    gate.block(pool, 1)
    before = pool.submit(list, data)
    data["more"] = 1
    after = pool.submit(list, data)
    del data
    gate.open()
    assert (before.result(), after.result()) == (["id"], ["id", "more"])


@pytest.mark.parametrize("cls", [LinearRegression, DecisionTreeRegressor])
def test_jobs_follow_a_shared_model_that_is_fitted_again(pool, cls):
    x = np.arange(3000.0)[:, None]
    model = pool.share(cls().fit(x, x[:, 0]))
    for slope in 2, 3:
        assert pool.submit(cls.predict, model, x).result() == pytest.approx(model.predict(x))
        assert next(pool.map(partial(cls.predict, model), [x])) == pytest.approx(model.predict(x))
        model.fit(x, slope * x[:, 0])


def test_a_shared_global_is_followed_without_its_buffers(make_pool, monkeypatch):
    pool = make_pool(1)
    pool.start()
    monkeypatch.setitem(globals(), "DATA", pool.share(frame()))
    assert pool.submit(lambda: DATA["text"].iloc[1]).result() == "bc"  # noqa: F821
    globals()["DATA"].columns = list("abcdefg")
    assert pool.submit(lambda: DATA["c"].iloc[1]).result() == "bc"  # noqa: F821
    assert pool._engine.caller_state._ledger.packed_bytes < 50_000


def test_a_hundred_thousand_small_arrays_can_be_shared():
    with mpqueue.Pool(1) as pool:
        arrays = pool.share(dict(enumerate(np.arange(100_000)[:, None])))
        assert pool.submit(lambda arrays: sum(arrays.values())[0], arrays).result() == sum(range(100_000))


def test_share_names_what_it_cannot_copy(pool):
    with pytest.raises(PicklingError, match=r"the dict given to share.*generator"):
        pool.share({"rows": (row for row in ())})


def test_memory_comes_back_from_idle_workers_when_the_caller_drops_the_object(monkeypatch):
    monkeypatch.setattr("mpqueue._engine.scheduler._PARK_AFTER", 0.05)
    with mpqueue.Pool(2) as pool:
        pool.start()
        data = pool.share(frame(9))
        assert set(pool.map(len, [data] * 20)) == {9}
        heap = pool._engine.caller_state.arrays.heap
        assert not heap.is_empty()
        del data
        deadline = time.monotonic() + 20
        while not heap.is_empty():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert pool.submit(int).result() == 0


def unsorted_matrix(kind=sparse.csr_matrix, rows=2000, each=200):
    """Its indices are out of order, and some are repeated."""
    columns = np.random.default_rng(0).integers(1000, size=rows * each, dtype="i4")
    return kind((np.ones(rows * each), columns, np.arange(rows + 1, dtype="i4") * each))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array])
def test_jobs_that_read_a_sparse_matrix_do_not_sort_it_under_each_other(pool, kind):
    def count(matrix):
        before = matrix.indices.tobytes()
        return matrix.count_nonzero(), matrix.sum(), matrix.indices.tobytes() == before

    wanted, original = (*count(unsorted_matrix(kind))[:2], True), unsorted_matrix(kind)
    by_hand = kind(tuple(map(pool.share, (original.data, original.indices, original.indptr))))
    for shared in pool.share(original), pool.share({"matrix": original})["matrix"], by_hand:
        assert list(pool.map(count, [shared] * 4)) == [wanted] * 4
    assert (original.indices == unsorted_matrix(kind).indices).all()
    shared = pool.share(original)
    pool.submit(lambda matrix: matrix.data.fill(0), shared).result()
    assert shared.sum() == 0
