"""What jobs cache on an object is dropped when the caller changes what it was made from, and only then."""

import pytest

from tests.programs import on_both_platforms

PROGRAM = """
import functools

class Settings:
    scale = 1

class Table:
    def __init__(self):
        self.scale, self.settings, self.rows = 1, Settings(), [1]
        self.memo, self.memos, self.is_dirty = None, {}, True

    def change(self, scale):
        self.scale = self.settings.scale = self.rows[0] = scale
        self.memo, self.is_dirty = None, True
        self.memos.clear()
        vars(self).pop("cached", None)

    def by_none(self):
        if self.memo is None:
            self.memo = self.scale
        return self.memo

    @property
    def by_flag(self):
        if self.is_dirty:
            self.value, self.is_dirty = self.total(), False
        return self.value

    def total(self):
        return sum(self.rows)

    def by_key(self, key):
        if key not in self.memos:
            self.memos[key] = self.settings.scale
        return self.memos[key]

    def by_default(self):
        return self.memos.setdefault("key", self.scale)

    @functools.cached_property
    def cached(self):
        return self.scale

    @functools.lru_cache
    def by_decorator(self):
        return self.scale

def through_argument(other):
    other.memo = other.memo or other.scale
    return other.memo

def through_global():
    if table.memo is None:
        table.memo = table.scale
    return table.memo

table = Table()
"""
READS = [
    "table.by_none()",
    "table.by_flag",
    "table.by_key(0)",
    "table.by_default()",
    "table.cached",
    "table.by_decorator()",
    "through_argument(table)",
    "through_global()",
]


@on_both_platforms
@pytest.mark.parametrize("read", READS)
def test_a_memo_that_only_workers_have_filled_follows_its_inputs(programs, read):
    programs.run(f"""{PROGRAM}
def job(_=None):
    return {read}

with Pool(1) as pool:
    for scale in 1, 2, 3, 1, 4:
        table.change(scale)
        assert [pool.submit(job).result(), *pool.map(job, "ab")] == [scale] * 3, scale
    futures = [table.change(scale) or pool.submit(job) for scale in range(20)]
    assert [each.result() for each in futures] == list(range(20))
    assert pool.stats().restarts == 0
""")


@on_both_platforms
def test_a_model_stays_loaded_until_what_it_was_loaded_from_changes(programs):
    programs.run("""
        class App:
            def __init__(self):
                self.path, self.threshold, self.model, self.port = "a", 0, None, None

            def connect(self):
                self.port = self.port or (self.path, "connected")

            def predict(self):
                if self.model is None:
                    self.model = self.path, time.monotonic_ns()
                return self.model, self.threshold, self.port

        app = App()
        def connect(): app.connect()
        def job(): return app.predict()

        with Pool(1, initializer=connect) as pool:
            model, _, port = pool.submit(job).result()
            for app.threshold in 1, 2:
                assert pool.submit(job).result() == (model, app.threshold, port)
            app.path = "b"
            model, _, port = pool.submit(job).result()
            assert (model[0], port) == ("b", ("a", "connected"))
    """)


@on_both_platforms
def test_a_change_to_a_global_empties_a_memo_and_spares_a_workers_books(programs):
    programs.run("""
        class Books:
            def __init__(self):
                self.rows, self.calls, self.memo = [], 0, None

            def note(self):
                self.rows.append(RATE)
                self.calls += 1
                self.memo = self.memo or RATE
                return self.rows, self.calls, self.memo

        books = Books()
        def job(): return books.note()

        with Pool(1) as pool:
            for RATE in 1, 2, 3:
                assert pool.submit(job).result() == ([1, 2, 3][:RATE], RATE, RATE)
    """)
