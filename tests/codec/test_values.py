"""Arguments, results and exceptions on their way."""

import dataclasses
import enum
import errno
import functools
import gc
import multiprocessing
import pickle
import random
import threading
from urllib.error import HTTPError

import numpy as np
import pytest
from PIL import Image

import mpqueue
from mpqueue._channel.layout import INLINE
from tests import jobs
from tests.programs import forked_only


def test_values_come_back_equal_at_every_size(pool):
    values = [None, True, -1.5, 10**5000 - 1, "\udcff☃", 1j, {"a": [(), {1}]}, bytearray(b"x"), range(3)]
    for size in 0, *range(INLINE - 40, INLINE + 8, 3), 4095, 4096, 70_000, 3_000_000:
        values += [b"b" * size, "é" * size, [b"x" * size]]
    assert [pool.submit(jobs.echo, value).result() for value in values] == values
    assert list(pool.map(jobs.echo, values)) == values
    assert list(pool.map(jobs.echo, iter(values), chunksize=7)) == values


def test_arrays_of_any_layout_arrive_equal_writable_and_outlive_the_pool(pool):
    def scribble(array):
        array[...] = array
        array.flags.writeable = False
        return array

    arrays = [
        np.array(3.0),
        np.zeros((0, 4)),
        np.array([None, "a"]),
        np.zeros(3, "i4,f8"),
        np.ones(999, "M8[s]"),
    ]
    for side in 3, 900:
        grid = np.arange(side * side, dtype=">i4").reshape(side, side)
        frozen = np.frombuffer(grid.tobytes(), np.uint8)
        arrays += [
            grid,
            grid.T,
            grid[::2, ::-1],
            frozen,
            np.broadcast_to(1, (side, side)),
            np.ma.masked_less(grid, 2),
        ]
    results = [pool.submit(scribble, array).result() for array in arrays] + list(pool.map(scribble, arrays))
    pool.shutdown()
    for sent, came in zip(arrays * 2, results, strict=True):
        assert type(came) is type(sent) and came.flags.writeable and np.array_equal(came, sent)


def test_images_travel(pool):
    image = Image.radial_gradient("L").convert("RGBA")
    assert pool.submit(Image.Image.rotate, image, 90).result() == image.rotate(90)


def test_a_reused_buffer_is_seen_as_it_was_handed_over(pool):
    def frames(size):
        frame = np.zeros(size, np.uint8)
        for value in range(60):
            frame[:] = value
            yield frame

    for size in 8, 300_000:
        futures = [pool.submit(np.max, frame) for frame in frames(size)]
        assert [future.result() for future in futures] == list(range(60))
        for view, options in (pool, {}), (pool, {"chunksize": 7}), (pool.options(retries=1), {}):
            assert list(view.map(np.max, frames(size), **options)) == list(range(60))


def test_items_of_one_batch_are_private_copies(pool):
    shared = []
    assert set(pool.map(lambda items: items.append(1) or len(items), [shared] * 500)) == {1}


def test_shared_arrays_and_their_views_are_not_copied(pool):
    def fill(array, value):
        array[...] = value
        return array

    grid = pool.share(shape=(4, 5), dtype="int16")
    assert not grid.any()
    returned = pool.submit(fill, grid[::-2, 1:].T, 7).result()
    assert grid.sum() == 7 * 8 and np.shares_memory(returned, grid)
    list(pool.map(fill, grid, range(4)))
    assert grid[:, 0].tolist() == [0, 1, 2, 3]
    copy = pool.share(grid.T)
    assert pool.submit(lambda: int(copy[0].sum())).result() == 6 and not np.shares_memory(copy, grid)
    pool.shutdown()
    grid += 1
    assert grid[3, 4] == 4


def test_a_shared_array_lives_as_long_as_its_job_and_its_space_comes_back_zeroed(make_pool, gate):
    pool = make_pool(1)
    gate.block(pool, 1)
    future = pool.submit(jobs.echo, pool.share(np.full(100_000, 5)))
    gc.collect()
    pool.share(np.full(100_000, 6))
    assert not pool.share(shape=100_000, dtype=int).any()
    gate.open()
    assert set(future.result()) == {5}


@pytest.mark.parametrize("arguments", [{}, {"array": [1], "shape": 1}, {"array": [None]}])
def test_share_refuses_what_it_cannot_share(arguments):
    with mpqueue.Pool(1) as pool, pytest.raises(TypeError, match="got"):
        pool.share(**arguments)


def test_callables_of_every_kind_are_captured_at_submit(make_pool, gate):
    class Scaler:
        factor = 2

        def __call__(self, value):
            return value * self.factor

        @classmethod
        def named(cls, value):
            return cls.__name__

    def factorial(n, *, floor=1):
        return floor if n < 2 else n * factorial(n - 1)

    pool, scaler, offset = make_pool(1), Scaler(), [1]
    gate.block(pool, 1)
    scaler.factor = 3
    calls = [
        scaler,
        scaler.__call__,
        Scaler.named,
        factorial,
        lambda x: x + offset[0],
        functools.partial(pow, 2),
        str,
    ]
    futures = [pool.submit(call, 4) for call in calls]
    scaler.factor, offset[0] = 0, 0
    gate.open()
    assert [future.result() for future in futures] == [12, 12, "Scaler", 24, 5, 16, "4"]


def test_closures_that_share_a_cell_still_do(pool):
    count = 0

    def bump():
        nonlocal count
        count += 1

    assert pool.submit(lambda first, second: first() or second(), bump, lambda: count).result() == 1
    assert pool.submit(lambda: bump() or count).result() == 1


def test_a_result_has_the_callers_own_class_and_leaves_it_alone(pool):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour
        made = 0

    def make():
        Point.made += 1
        return Point(Colour.RED)

    init = Point.__init__
    assert pool.submit(make).result() == Point(Colour.RED)
    assert Point.made == 0 and Point.__init__ is init


def test_the_module_level_random_functions_are_not_copied(pool):
    for draw in random.random, np.random.rand:
        assert len({pool.submit(draw).result() for _ in range(20)}) == 20


def test_a_connection_can_be_an_argument(programs):
    programs.run("""
        import multiprocessing
        ours, theirs = multiprocessing.Pipe()
        with Pool(1) as pool:
            pool.submit(lambda link: link.send("hello"), theirs).result()
        assert ours.recv() == "hello"
        multiprocessing.resource_sharer.stop()
    """)


class Positioned(Exception):
    __slots__ = ("line",)

    def __init__(self, path, line):
        super().__init__(f"bad {path}")
        self.path, self.line = path, line


class Missing(OSError):
    def __init__(self, *, path):
        super().__init__(errno.ENOENT, "gone", path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Positioned("a.png", 7),
        lambda: Missing(path="a.png"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: SystemExit(4),
        lambda: KeyboardInterrupt("in the job"),
        lambda: StopIteration(5),
        lambda: ValueError("x" * 200_000),
        lambda: multiprocessing.TimeoutError("late"),
    ],
)
def test_an_exception_keeps_its_type_attributes_and_traceback(pool, make):
    came, made = pool.submit(lambda: jobs.fail(make())).exception(), make()
    assert (type(came), came.args, str(came)) == (type(made), made.args, str(made))
    for name in "path", "line", "errno", "filename", "code", "value", "reason":
        assert getattr(came, name, None) == getattr(made, name, None)
    assert "raise error" in str(came.__cause__)


@pytest.mark.parametrize("attach", [threading.Lock, jobs.Unloadable])
def test_an_exception_keeps_its_type_when_a_part_cannot_travel(pool, attach):
    def job():
        error = Missing(path="a.png")
        error.extra, error.tries = attach(), 3
        raise error

    error = pool.submit(job).exception()
    assert (type(error), str(error), error.extra, error.tries) == (
        Missing,
        str(Missing(path="a.png")),
        None,
        3,
    )
    assert "could not travel" in error.__notes__[0]


def test_an_http_error_is_retried_and_keeps_its_headers_also_inside_another_error(pool, tmp_path):
    def fetch():
        with (tmp_path / "requests").open("a") as file:
            file.write("x")
        return HTTPError("a.png", 503, "busy", {"Retry-After": "1"}, file)

    retrying = pool.options(retries=2, retry_on=OSError, backoff=0.001)
    direct = retrying.submit(lambda: jobs.fail(fetch())).exception()
    assert (tmp_path / "requests").read_text() == "xxx"
    outer = pool.submit(lambda: jobs.fail(ValueError(threading.Lock(), [fetch()]))).exception()
    assert "lock" in outer.args[0]
    for error in direct, outer.args[1][0]:
        assert (type(error), str(error)) == (HTTPError, "HTTP Error 503: busy")
        assert error.headers == {"Retry-After": "1"}


def test_the_message_survives_an_exception_whose_class_cannot_travel(pool):
    def job():
        raise type("Local", (Exception,), {"lock": threading.Lock()})("the message")

    with pytest.raises(mpqueue.RemoteError, match="Local: the message"):
        pool.submit(job).result()


@forked_only  # only a fork has the socket
def test_a_job_on_the_callers_connection_is_told_the_cause_and_the_cure(programs):
    programs.run("""
        import socket
        ours, theirs = socket.socketpair()
        with ours, theirs, Pool(1) as pool:
            error = pool.submit(lambda: ours.send(b"query")).exception()
            other = pool.submit(lambda: open("missing")).exception()
        assert "initializer" in error.__notes__[0] and not hasattr(other, "__notes__")
    """)


def test_a_partial_keeps_its_attributes(pool):
    named = functools.update_wrapper(functools.partial(max, 1), max)
    assert pool.submit(getattr, named, "__name__").result() == "max"


def test_what_cannot_travel_fails_its_own_job_and_is_named(pool):
    lock = threading.Lock()
    cases = {
        r"argument 2 \(a lock\) of job 'max'": pool.submit(max, 1, lock),
        "argument 'key'": pool.submit(max, 1, key=lock),
        "the function": pool.submit(lambda: lock),
        r"the result \(a lock\)": pool.submit(lambda: threading.Lock()),
        "an argument of job 'echo'.*will not load": pool.submit(jobs.echo, jobs.Unloadable()),
        "the result of job 'Unloadable'.*will not load": pool.submit(jobs.Unloadable),
    }
    for pattern, future in cases.items():
        with pytest.raises(pickle.PickleError, match=pattern):
            future.result()
    assert pool.submit(abs, -1).result() == 1 and pool.stats().failed == len(cases)


def test_what_cannot_travel_fails_its_own_item(pool):
    def job(item):
        return {"lock": threading.Lock, "unloadable": jobs.Unloadable}.get(item, lambda: item)()

    items = [*range(300), threading.Lock(), jobs.Unloadable(), "lock", "unloadable", *range(300)]
    for view in pool, pool.options(retries=1, retry_on=OSError):
        results = list(view.map(job, items, errors="return"))
        assert results[:300] == results[304:] == list(range(300))
        assert [type(each.error) for each in results[300:304]] == [
            pickle.PicklingError,
            pickle.UnpicklingError,
        ] * 2
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="the function"):
        list(pool.map(lambda _: lock, range(3)))


def test_a_view_of_a_shared_array_may_be_of_a_subclass(pool):
    def fill(array):
        array[array > -1] = 7
        return type(array), int(np.ma.count_masked(array))

    shared = pool.share(shape=4, dtype=int)
    masked = np.ma.masked_array(shared, [1, 0, 0, 0])
    assert pool.submit(fill, masked[1:]).result() == (np.ma.MaskedArray, 0) and shared.tolist() == [
        0,
        7,
        7,
        7,
    ]
    assert pool.submit(np.ma.count_masked, masked).result() == 1
