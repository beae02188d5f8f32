"""What a `JobQueue` does with no runner: pushing, inspecting, retrying and removing jobs."""

import collections
import enum
import functools
import pathlib
import pickle
import subprocess
import sys
import tracemalloc

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpqueue
from mpqueue import validators
from mpqueue.durable import payload
from tests.durable.support import on_each_store
from tests.programs import EXHAUSTIVE


@on_each_store
def test_a_pushed_job_is_listed_by_another_queue_on_the_store(make_queue):
    job = make_queue(queues={"default": 1, "high": 3}).options(queue="high").push("resize", "a", size=3)
    [listed] = make_queue().list()
    assert listed == job
    assert (listed.name, listed.args, listed.kwargs) == ("resize", ["a"], {"size": 3})
    assert (listed.queue, listed.state, listed.attempts, listed.error) == ("high", "todo", 0, None)


@on_each_store
def test_stats_count_each_state_and_queue(make_queue):
    jobs = make_queue(queues={"a": 1, "b": 1, "c": 1})
    jobs.push_many("t", [(1,), (2,)])
    jobs.options(queue="b", delay=60).push("t")
    assert jobs.stats() == (3, 0, 0, 0, 0, 0, {"a": 2, "b": 1, "c": 0})
    assert jobs.health() == (True, None, 0)


def test_an_id_is_taken_until_its_job_is_removed(jobs):
    first = jobs.options(id=7).push("t", 1)
    with pytest.raises(mpqueue.DuplicateJob, match="'7'"):
        jobs.options(id="7").push("other", 2)
    assert jobs.get(7).args == [1]
    assert (jobs.remove(7), jobs.remove(7), jobs.get(7)) == (True, False, None)
    with pytest.raises(mpqueue.JobFailed, match="removed"):
        first.result()
    assert jobs.options(id=7).push("t", 3).args == [3]


def test_equal_pushes_get_fresh_ids_and_keep_their_order(jobs):
    pushed = [jobs.push("t"), *jobs.push_many("t", ((n,) for n in range(6000))), jobs.push("t")]
    assert list(jobs.list("todo")) == pushed
    assert len(set(pushed)) == 6002


def test_result_times_out_while_the_job_waits(memory):
    with pytest.raises(TimeoutError, match="todo"):
        memory.push("t").result(timeout=0.01)


def test_retry_names_a_missing_job(memory):
    with pytest.raises(KeyError, match="nope"):
        memory.retry("nope")


def test_list_streams(memory):
    memory.push_many("t", [("x" * 1000,)] * 20_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in memory.list()) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_a_task_is_still_its_function(memory):
    @memory.task
    def double(x):
        """Twice x."""
        return 2 * x

    assert (double(4), double.name, double.__doc__) == (8, "double", "Twice x.")
    assert double.push(x=1).kwargs == {"x": 1}
    assert memory.push("t", name=1, self=2).kwargs == {"name": 1, "self": 2}


def test_a_name_belongs_to_one_function(memory):
    for _ in range(2):  # as when a notebook's cell runs again
        memory.register_many({"size": len, "power": functools.partial(pow, 2)})
    with pytest.raises(ValueError, match=r"'size' is taken by builtins\.len"):
        memory.register("size", abs)


def test_the_default_queue_takes_module_level_pushes(memory):
    with pytest.raises(RuntimeError, match="set_default"):
        mpqueue.push("t")
    mpqueue.set_default(memory)
    try:
        assert list(memory.list()) == [] != [mpqueue.push("t", 1)] == list(memory.list())
    finally:
        mpqueue.set_default(None)


def test_memory_stores_are_separate_and_leave_no_file():
    first, second = mpqueue.JobQueue(":memory:"), mpqueue.JobQueue(":memory:")
    first.push("t")
    assert (first.stats().todo, second.stats().todo) == (1, 0)
    folder = pathlib.Path(str(first._store)).parent
    assert folder.stat().st_mode & 0o077 == 0
    del first, second
    assert not folder.exists()


@on_each_store
def test_a_pickled_queue_pushes_to_the_same_store(jobs):
    with pickle.loads(pickle.dumps(jobs)) as copy:
        assert jobs.get(copy.push("t", 1).id).args == [1]


def test_validators_refuse_a_whole_batch(make_queue):
    jobs = make_queue(validators=[validators.allow("t"), validators.max_payload(20)])
    with pytest.raises(mpqueue.JobRejected, match="'other'"):
        jobs.push("other")
    with pytest.raises(mpqueue.JobRejected, match="at most 20 bytes"):
        jobs.push_many("t", [("short",), ("x" * 30,)])
    assert jobs.stats().todo == 0


async def _coroutine():
    pass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda jobs: jobs.options(id=" "), ValueError, "id must not be blank"),
        (lambda jobs: jobs.options(id="\udcff"), ValueError, "Unicode"),
        (lambda jobs: jobs.options(id=(1, 2)), TypeError, "id must be a string"),
        (lambda jobs: jobs.options(queue="nope"), ValueError, "'default', got 'nope'"),
        (lambda jobs: jobs.options(delay=-1), ValueError, "delay must be 0 or more"),
        (lambda jobs: jobs.options(id="a").push_many("t", [()]), ValueError, "id="),
        (lambda jobs: jobs.push(""), ValueError, "name must not be blank"),
        (lambda jobs: jobs.push(len), TypeError, "name must be a string"),
        (lambda jobs: jobs.push("$"), ValueError, "shell"),
        (lambda jobs: jobs.push_many("t", ["ab"]), TypeError, "item 0 must be a tuple"),
        (lambda jobs: jobs.list("failed"), ValueError, "'fail'.*got 'failed'"),
        (lambda jobs: jobs.task(queue="nope")(len), ValueError, "got 'nope'"),
        (lambda jobs: jobs.task(time_limit=-1)(len), ValueError, "time_limit"),
        (lambda jobs: jobs.task(retrys=1)(len), TypeError, "'retrys'"),
        (lambda jobs: jobs.task("name"), TypeError, "callable"),
        (lambda jobs: jobs.task(_coroutine), TypeError, "asyncio.run"),
        (lambda jobs: mpqueue.JobQueue(":memory:", lease=0), ValueError, "lease must be more than 0"),
        (lambda jobs: mpqueue.JobQueue(""), ValueError, "path or a URL"),
        (lambda jobs: mpqueue.JobQueue(None), TypeError, "NoneType"),
        (lambda jobs: mpqueue.JobQueue("postgres://u:secret@h"), ValueError, "got postgres://$"),
    ],
)
def test_a_wrong_call_is_named_and_stores_nothing(memory, call, error, message):
    with pytest.raises(error, match=message):
        call(memory)
    assert not list(memory.list())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(st.lists(JSON, max_size=3), st.dictionaries(st.text(), JSON, max_size=3))
@settings(max_examples=100 if EXHAUSTIVE else 20)
def test_json_values_come_back_the_same(args, kwargs):
    assert repr(payload.decode_call(payload.encode_call(args, kwargs))) == repr((tuple(args), kwargs))


def test_near_relatives_of_json_come_back_as_json(jobs):
    level = enum.IntEnum("Level", "LOW")
    job = jobs.push("t", (1, (2,)), pathlib.Path("a/\udcff"), level.LOW, collections.Counter("a"))
    assert repr(job.args) == repr([[1, [2]], "a/\udcff", 1, {"a": 1}])
    assert repr(jobs.push("t", numpy.int64(3), numpy.float32(0.5)).args) == "[3, 0.5]"


def test_long_lists_of_numbers_come_back_the_same(memory):
    lists = [list(range(10_000)), [n / 3 for n in range(4096)], [0] * 5000 + [True, "a"]]
    assert repr(memory.push("t", *lists).args) == repr(lists)


def _cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (b"secret", TypeError, "is of type bytes"),
        ({"a": [0, {"secret"}]}, TypeError, r"at \['a'\]\[1\], is of type set"),
        ({1: "secret"}, TypeError, "key of type int"),
        (float("nan"), ValueError, "nan"),
        ("\ud83d\ude00", ValueError, "surrogates"),
        pytest.param(10**5000, ValueError, "digits", id="huge integer"),
        ([0.5] * 5000 + [float("inf")], ValueError, r"at \[5000\], is inf"),
        pytest.param([[10**18] * 1000] * 10**5, ValueError, "32 MiB", id="many numbers"),
        (_cycle(), ValueError, "contains itself"),
        pytest.param("x" * payload.LIMIT, ValueError, "32 MiB", id="long string"),
        pytest.param([["x" * 10**6] * 10**6] * 10**6, ValueError, "32 MiB", id="an exabyte"),
    ],
)
def test_an_argument_that_would_not_come_back_is_named(memory, value, error, message):
    @memory.task
    def resize(path, options):
        pass

    for push, named in [
        (lambda: resize.push("a", value), r"argument 2 \('options'\) of resize"),
        (lambda: resize.push("a", options=value), "argument 'options' of resize"),
        (lambda: memory.push_many("other", [(1,), (value,)]), "argument 1 of other in item 1"),
    ]:
        with pytest.raises(error, match=f"^{named}.*{message}") as caught:
            push()
        assert "secret" not in str(caught.value)
    assert not list(memory.list())


def test_a_payload_just_below_the_limit_is_stored(jobs):
    text = "x" * (payload.LIMIT - 100)
    assert jobs.push("t", text).args == [text]


def test_pushing_loads_neither_the_pool_nor_optional_libraries():
    script = "import sys, mpqueue; mpqueue.JobQueue(':memory:').push('t'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "sqlite3" in loaded
    assert not {"mpqueue._engine.engine", "click", "rich", "yaml", "redis", "cloudpickle"} & set(loaded)
