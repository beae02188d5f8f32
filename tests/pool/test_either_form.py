"""What the compiled form could do differently from the pure one."""

import copy
import inspect
import traceback
import weakref
from unittest import mock

import mpqueue
from tests.jobs import eventually, fail


def test_a_futures_methods_are_like_those_of_a_python_class(pool):
    future = pool.submit(abs, -1)
    assert list(inspect.signature(future.result).parameters) == ["timeout"]
    assert weakref.WeakMethod(future.result)()() == copy.copy(future).result() == 1
    with mock.patch.object(mpqueue.Future, "result", return_value=2):
        assert future.result() == 2


def test_the_frames_of_an_inline_job_begin_with_its_function():
    with mpqueue.Pool(inline=True) as pool:
        [failure] = pool.map(fail, [KeyError()], errors="return")
        errors = failure.error, pool.submit(fail, error=KeyError()).exception()
    for error in errors:
        assert [frame.name for frame in traceback.extract_tb(error.__traceback__)] == ["fail"]


def test_a_job_that_is_all_c_has_no_frames_in_its_stack(make_pool):
    pool = make_pool(1)
    _results = pool.map(sum, [range(100_000)] * 500_000, chunksize=500_000)
    eventually(lambda: pool.workers()[0].job_id and pool._engine._ring.rows[0].items)
    assert "File" not in pool.stack(0)
    pool.kill_workers()


def test_a_count_may_be_larger_than_a_machine_word(make_pool):
    pool = make_pool(1, max_tasks_per_child=10**30, max_pending=10**30, max_memory=10**30)
    assert pool.submit(abs, -1).result() == 1
    assert list(pool.map(abs, [-1, -2])) == [1, 2]
