"""However a map's items and results travel, they arrive equal, private and writable, and each fails alone."""

import dataclasses
import datetime
import enum
import os
import pickle
import sys
import textwrap
import threading
import time
import types
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import mpqueue
from tests import jobs

MANY = 300
"""Enough items for a map's batches to grow past the size at which they become a series."""


@pytest.fixture
def pool():
    with mpqueue.Pool(2) as pool:
        yield pool


def same(item):
    return item


def round_trips(pool, item, count=MANY):
    """The item, after each of the ways there and back."""
    return [
        pool.submit(same, item).result(),
        *pool.map(same, [item] * count),
        *pool.map(same, iter([item] * 20)),
    ]


LAYOUTS = {
    "as it is": lambda array: array,
    "transposed": lambda array: array.T,
    "reversed": lambda array: np.flip(array)[...] if array.ndim else array,
    "strided": lambda array: array[..., ::2] if array.ndim else array,
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "read-only": lambda array: np.ndarray(array.shape, array.dtype, array.tobytes()),
    "unaligned": lambda array: np.ndarray(array.shape, array.dtype, b"\0" + array.tobytes(), 1),
}
DTYPES = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
DTYPES |= arrays.array_dtypes(allow_subarrays=True, max_size=3)
SHAPES = arrays.array_shapes(min_dims=0, min_side=0) | st.sampled_from([(40, 50), (3000,), (8, 16, 9)])


@given(dtype=DTYPES, shape=SHAPES, layout=st.sampled_from(sorted(LAYOUTS)), seed=st.integers(0, 99))
def test_arrays_arrive_as_they_were(pool, dtype, shape, layout, seed):
    noise = np.random.default_rng(seed).integers(0, 2, np.prod(shape, dtype=int) * dtype.itemsize, "u1")
    array = LAYOUTS[layout](np.ndarray(shape, dtype, noise).copy())
    copies = round_trips(pool, array, 120)
    for copy in copies:
        assert (type(copy), copy.dtype, copy.shape) == (np.ndarray, array.dtype, array.shape)
        assert copy.tobytes() == array.tobytes()
        assert copy.flags.writeable
        assert copy.flags.aligned
        assert copy.flags.fnc == array.flags.fnc
    assert not any(map(np.shares_memory, copies, copies[1:]))


@pytest.mark.parametrize(
    "array",
    [
        np.array([{"a": 1}, None, "text"], object),
        np.array(["one", "two"], "T"),
        np.arange(6, dtype=np.dtype("f4", metadata={"unit": "m"})),
        np.ma.masked_array([1.0, 2.0], [True, False]),
        np.rec.array([(1, 2.0)], "i4,f8"),
    ],
    ids=["objects", "strings", "metadata", "masked", "records"],
)
def test_arrays_that_are_more_than_bytes(pool, array):
    for copy in round_trips(pool, array):
        assert (type(copy), copy.dtype, copy.dtype.metadata) == (
            type(array),
            array.dtype,
            array.dtype.metadata,
        )
        assert copy.tolist() == array.tolist()


def test_arrays_of_any_mix_of_sizes_keep_their_places(pool):
    sizes = np.random.default_rng(0).choice([0, 3, 200, 3000, 30_000, 100_000], 1500, p=[0.19] * 5 + [0.05])
    items = [{"at": at, "data": np.full(size, at)} for at, size in enumerate(sizes)]
    results = pool.map(lambda item: np.tile(item["data"], item["at"] % 3), items)
    for at, (size, result) in enumerate(zip(sizes, results, strict=True)):
        assert result.shape == (size * (at % 3),)
        assert (result == at).all()


MODES = sorted({*Image.MODES})


@given(
    mode=st.sampled_from(MODES),
    size=st.tuples(st.integers(0, 70), st.integers(0, 70)),
    palette=st.sampled_from([None, "RGB", "RGBA"]),
    colours=st.integers(1, 256),
    info=st.dictionaries(st.sampled_from(["dpi", "exif", "comment"]), st.binary() | st.tuples(st.integers())),
    transparent=st.booleans(),
)
def test_images_arrive_as_they_were(pool, mode, size, palette, colours, info, transparent):
    noise = np.random.default_rng(colours).bytes
    image = Image.frombytes(mode, size, noise(4 * size[0] * size[1])) if min(size) else Image.new(mode, size)
    image.info.update(info)
    if mode in ("P", "PA") and palette and min(size):
        image.putpalette(noise(colours * len(palette)), palette)
        image.info.update({"transparency": 0} if transparent else {})
    for copy in round_trips(pool, image, 30):
        assert (copy.mode, copy.size, copy.info, copy.tobytes()) == (mode, size, image.info, image.tobytes())
        if mode in ("P", "PA") and min(size):
            assert copy.getpalette("RGBA") == image.getpalette("RGBA")
            assert copy.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()
        assert not copy.readonly


def test_an_opened_image_keeps_its_class(pool, tmp_path):
    Image.new("RGB", (80, 80), "teal").save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert all(copy == image for copy in round_trips(pool, image, 30))


@dataclasses.dataclass
class Record:
    name: str
    parts: list

    class Kind(enum.Enum):
        ONE = 1


VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.text()
    | st.binary()
    | st.builds(bytearray, st.binary())
    | st.just(Record.Kind.ONE),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["id", "name"]), inner)
        | st.frozensets(st.integers(), max_size=1)
        | st.builds(Record, st.text(), st.lists(inner))
        | st.builds(Path, st.sampled_from(["a/b.jpg", "/", ""]))
        | st.just("long" * 2000)
    ),
    max_leaves=6,
)


@given(values=st.lists(VALUES, min_size=1, max_size=8), generated=st.booleans())
def test_any_mix_of_values(pool, values, generated):
    items = values * 60
    assert list(map(repr, pool.map(same, iter(items) if generated else items))) == list(map(repr, items))
    assert list(pool.map(lambda *pair: pair, items, range(999))) == list(zip(items, range(999), strict=False))


def test_an_object_in_many_items_is_private_to_each(pool):
    def grow(item):
        item["seen"].append(1)
        item["array"] += 1
        return len(item["seen"]), item["array"].sum()

    shared = {"seen": [], "array": np.zeros(4)}
    assert set(pool.map(grow, [shared] * 3000)) == {(1, 4)}
    assert set(pool.map(grow, [{**shared} for _ in range(3000)])) == {(1, 4)}


def test_an_object_that_a_job_returns_again_is_a_new_value(pool):
    reused = Record("reused", [np.zeros(300)])

    def refill(number):
        reused.parts[0][:] = number
        reused.parts[1:] = [number]
        return reused

    results = list(pool.map(refill, range(3000)))
    assert [(each.parts[0][-1], each.parts[1]) for each in results] == [(n, n) for n in range(3000)]


def test_a_generator_may_refill_what_it_yields(pool):
    def frames():
        frame = {"pixels": np.zeros(500), "tags": []}
        for number in range(2000):
            frame["pixels"][:], frame["tags"][:] = number, [number]
            yield frame

    assert list(pool.map(lambda frame: frame["pixels"][0] - frame["tags"][0], frames())) == [0] * 2000
    assert list(pool.map(lambda frame: frame["tags"][0], frames())) == list(range(2000))


def test_identity_within_a_value_is_kept(pool):
    loop = [np.ones(3), "name"]
    loop += loop[0], loop
    assert all(copy[0] is copy[2] and copy[3] is copy for copy in round_trips(pool, loop))


def test_a_crash_costs_one_item_and_none_runs_twice(pool):
    runs = pool.share(shape=2000, dtype=int)

    def work(item):
        runs[item["at"]] += 1
        if item["at"] % 700 == 699:
            os._exit(1)
        return {"at": item["at"], "data": item["data"] + 1}

    results = list(
        pool.map(work, [{"at": at, "data": np.full(400, at)} for at in range(2000)], errors="return")
    )
    assert [each.index for each in results if isinstance(each, mpqueue.Failure)] == [699, 1399]
    assert all((each["data"] == at + 1).all() for at, each in enumerate(results) if at % 700 != 699)
    assert (runs == 1).all()


def test_results_before_a_slow_item_come_without_it(pool, tmp_path):
    def work(number):
        while number == 1500 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return np.full(400, number)

    for number, result in enumerate(pool.map(work, range(3000), timeout=60)):
        assert (result == number).all()
        if number == 1499:
            (tmp_path / "go").touch()


def test_a_retry_gets_the_item_as_it_was(pool):
    def spoil(array):
        array += 1
        if mpqueue.current_job().attempt == 1 and array[0] % 100 == 0:
            raise ValueError
        return array

    results = pool.options(retries=1, backoff=0).map(spoil, [np.full(400, at) for at in range(1000)])
    assert [each[-1] for each in results] == list(range(1, 1001))


def test_results_outlast_their_pool():
    with mpqueue.Pool(2) as pool:
        results = pool.map(lambda number: np.full(1000, number), range(2000))
    assert [each[-1] for each in results] == list(range(2000))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize(
    ("bad", "error"), [(threading.Lock, pickle.PicklingError), (Unloadable, pickle.UnpicklingError)]
)
def test_a_value_that_cannot_travel_fails_alone(pool, bad, error):
    def make(at):
        return {"at": at, "extra": bad() if at % 97 == 0 else None}

    for results in (
        pool.map(same, map(make, range(2000)), errors="return"),
        pool.map(make, range(2000), errors="return"),
    ):
        for at, result in enumerate(results):
            assert isinstance(result.error, error) if at % 97 == 0 else result == make(at)


def test_a_result_whose_pickling_exits_leaves_no_trace_in_the_next(pool):
    class Exits:
        def __reduce__(self):
            sys.exit(3)

    kept = []

    def work(number):
        kept[:] = [number]
        return [kept, Exits() if number % 100 == 99 else None]

    for number, result in enumerate(pool.map(work, range(2000), errors="return")):
        assert isinstance(result.error, SystemExit) if number % 100 == 99 else result == [[number], None]


def test_a_class_that_workers_cannot_import_fails_only_its_own_items(pool, monkeypatch):
    pool.submit(int).result()
    monkeypatch.setitem(sys.modules, "json.absent", module := types.ModuleType("json.absent"))
    module.__file__ = sys.modules["json"].__file__
    module.Thing = type("Thing", (), {"__module__": module.__name__})
    results = list(pool.map(same, [module.Thing(), {"at": 1}] * MANY, errors="return"))
    assert results[1::2] == [{"at": 1}] * MANY
    assert all("No module named 'json.absent'" in str(each.error) for each in results[::2])


def test_a_class_that_a_job_has_made_travels_with_its_instances(pool):
    def make(number):
        return type("Made", (), {"number": number})()

    assert [each.number for each in pool.map(make, range(MANY))] == list(range(MANY))


def test_times_keep_their_fold(pool):
    times = [datetime.datetime(2020, 11, 1, 1, 30, fold=1), datetime.time(1, 30, fold=1)]
    assert {each.fold for copy in round_trips(pool, times) for each in copy} == {1}


@dataclasses.dataclass(unsafe_hash=True)
class Member:
    name: str
    group: set = dataclasses.field(compare=False)


def test_a_set_whose_members_lead_back_to_it(pool):
    group = set()
    group.add(Member("one", group))
    for copy in round_trips(pool, group):
        assert copy == group
        assert next(iter(copy)).group is copy


class Exhausted:
    def __reduce__(self):
        return next, (iter(()),)


def test_a_result_whose_loading_raises_stop_iteration_fails_alone(pool):
    results = pool.map(lambda at: [Exhausted() if at % 50 == 49 else at], range(2000), errors="return")
    for at, result in enumerate(results):
        assert isinstance(result.error, pickle.UnpicklingError) if at % 50 == 49 else result == [at]


def test_a_palette_stays_as_it_was_after_a_conversion(pool):
    image = Image.linear_gradient("L").convert("RGB").quantize(7)
    image.info["transparency"] = b"\0\x80"
    converted = image.convert("RGBA")
    for copy in round_trips(pool, image, 8):
        assert (copy.palette.mode, copy.palette.tobytes()) == (image.palette.mode, image.palette.tobytes())
        assert copy.convert("RGBA") == converted


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves cargoes")
def test_a_slow_input_takes_little_more_shared_memory_than_its_items(pool, tmp_path, monkeypatch):
    reserved, allocate = [], os.posix_fallocate

    def frames():
        for number in range(30):
            time.sleep(0.006)  # longer than a capture lasts
            yield np.full(6000, number)
        (tmp_path / "go").touch()

    def work(frame):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return int(frame[0])

    monkeypatch.setattr(os, "posix_fallocate", lambda *args: reserved.append(args[2]) or allocate(*args))
    assert list(pool.map(work, frames())) == list(range(30))
    assert sum(reserved) < 16 << 20


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("closed", [False, True])
def test_a_forked_child_never_reads_results_that_its_parent_has_overwritten(pool, closed):
    results = pool.map(lambda number: np.full(400, number), range(2000), errors="return")
    pool.shutdown() if closed else pool.drain()
    go, release = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(go, 1)
            right = [
                not closed and "forked" in str(each.error) if type(each) is mpqueue.Failure else each[0] == at
                for at, each in enumerate(results)
            ]
            os._exit(right != [True] * 2000)
        finally:
            os._exit(2)
    list(results)
    if not closed:
        list(pool.map(lambda _: np.full(400, -1), range(2000)))
    os.write(release, b"!")
    os.close(go)
    os.close(release)
    assert os.waitpid(child, 0)[1] == 0


def test_libraries_small_values_arrive_equal(pool):
    def record(number):
        numbers = [cls(number) for cls in (np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64)]
        safe = uuid.UUID(int=number, is_safe=list(uuid.SafeUUID)[number % 3])
        zone = datetime.timezone(datetime.timedelta(hours=number % 3))
        return [*numbers, safe, safe.is_safe, datetime.datetime(2024, 1, 1, tzinfo=zone)]

    sent = [record(number) for number in range(40)]
    got = list(pool.map(jobs.echo, sent))
    assert repr(got) == repr(sent) and [each[6].is_safe for each in got] == [each[7] for each in sent]


def test_the_groups_of_a_dataframe_arrive_equal_and_private(pool):
    def edit(group):
        group.columns.name = f"{group.columns.name} edited"
        group.iloc[0, 1] = "new"
        return group

    words = [None if n == 77 else "é" * (n % 4) * (n % 9 > 0) for n in range(400)]
    table = pd.DataFrame({"key": np.arange(400) % 45, "text": pd.array(words, "string[pyarrow]")})
    table.index = pd.Index([f"row {n}" for n in range(400)], name="label")
    groups = [group for _, group in table.groupby("key")] + [table[5:9], table[:0].reindex(["none"])]
    for got, group in zip(list(pool.map(edit, groups)), groups, strict=True):
        pd.testing.assert_frame_equal(got, edit(group.copy()))


def test_a_class_that_copyreg_pickles_stays_one_class(programs):
    (programs.folder / "creator.py").write_text(
        textwrap.dedent("""
            import copyreg

            class Meta(type):
                pass

            def create(name):
                print("made")
                globals()[name] = Meta(name, (list,), {})
                return globals()[name]

            copyreg.pickle(Meta, lambda cls: (create, (cls.__name__,)))
        """)
    )
    out = programs.run("""
        import creator
        cls = creator.create("Individual")
        with Pool(1) as pool:
            back = list(pool.map(jobs.echo, [cls([n]) for n in range(200)]))
        assert {*map(type, back)} == {cls} == {creator.Individual} and back == [[n] for n in range(200)]
    """)
    assert out.count("made") <= 2  # in the caller, and in a fresh worker
