"""`options(memory=)`, `memory_budget` and `options(max_running=)`."""

import asyncio
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpqueue
from mpqueue._engine.memory import free_memory
from mpqueue._policy.admission import Admission, Cap, Line
from tests.jobs import Gate, echo, eventually, fail


def span(size):
    began = time.monotonic()
    time.sleep(0.02)
    return began, time.monotonic(), size


def beside_each(spans):
    """For each job, the sizes of all that were running as it began."""
    return [[size for began, ended, size in spans if began <= moment < ended] for moment, _, _ in spans]


@pytest.mark.parametrize("chunksize", [None, 2])
def test_running_items_fit_the_budget_and_a_larger_one_runs_alone(make_pool, chunksize):
    sizes = [30, 60, 10, 150, 40, 40, 40, 0, 100, 10] * 3
    view = make_pool(4, memory_budget=100).options(memory=lambda size: size)
    spans = list(view.map(span, sizes, chunksize=chunksize))
    assert [size for _, _, size in spans] == sizes
    for running in beside_each(spans):
        assert sum(running) <= 100 or [size for size in running if size] == [150]


def test_jobs_that_fit_run_together_and_small_ones_do_not_pass_a_large_one(make_pool, gate):
    pool = make_pool(4, memory_budget=100)
    gate.block(pool.options(memory=40), 2)
    large, small = pool.options(memory=500).submit(span, 500), pool.options(memory=1).submit(span, 1)
    assert pool.submit(echo, "needs none").result() == "needs none"
    assert not (large.running() or large.done() or small.running() or small.done())
    gate.open()
    assert large.result()[1] <= small.result()[0]


def test_the_default_budget_is_the_free_memory(pool, gate):
    gate.block(pool.options(memory=1e6), 1)
    assert pool.options(memory=1e6).submit(echo, 1).result() == 1
    huge = pool.options(memory=1e15).submit(echo, 2)
    assert pool.submit(echo, 3).result() == 3 and not huge.done()
    gate.open()
    assert huge.result() == 2


@pytest.mark.parametrize(
    "line, folder, files",
    [
        (
            "0::/pod/box",
            "pod",
            {"max": "9000", "current": "5000", "stat": "active_file 300\ninactive_file 700"},
        ),
        (
            "4:memory:/pod",
            "memory/pod",
            {
                "limit_in_bytes": "9000",
                "usage_in_bytes": "5000",
                "stat": "total_active_file 300\ntotal_inactive_file 700",
            },
        ),
    ],
)
def test_a_containers_free_memory_includes_its_cached_files(tmp_path, line, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in files.items():
        (group / f"memory.{name}").write_text(text + "\n")
    assert free_memory(str(tmp_path)) == 5000


def test_max_running_holds_over_maps_jobs_and_derived_views(make_pool):
    view = make_pool(4).options(max_running=2)
    futures = [view.options(id=n + 1).submit(span, 1) for n in range(6)]
    spans = [*view.map(span, [1] * 12), *(future.result() for future in futures)]
    assert max(map(len, beside_each(spans))) <= 2


def test_other_jobs_pass_those_that_wait_for_max_running(make_pool, gate):
    pool = make_pool(3, memory_budget=100)
    view = pool.options(max_running=2, memory=10)
    gate.block(view, 2)
    waiting = view.submit(echo, 1)
    assert pool.options(memory=80).submit(echo, 2).result() == 2
    assert list(pool.options(max_running=1).map(echo, range(50))) == list(range(50))
    assert not waiting.done() and pool.stats().waiting == 1
    gate.open()
    assert waiting.result() == 1


def test_however_a_job_ends_its_place_is_free_again(make_pool, gate):
    pool = make_pool(1, memory_budget=10)
    view = pool.options(max_running=1, memory=10)
    gate.block(pool, 1)
    admitted, waiting = view.submit(echo, 1), view.submit(echo, 2)
    eventually(lambda: admitted._job.position >= 0)
    assert waiting.cancel() and admitted.cancel()
    gate.open()
    troubled = [
        view.submit(os._exit, 1),
        view.options(time_limit=0.05).submit(time.sleep, 60),
        view.options(retries=2, backoff=0).submit(fail, KeyError()),
        view.submit(echo, (n for n in ())),
    ]
    assert all(future.exception() for future in troubled)
    assert all(isinstance(each, mpqueue.Failure) for each in view.map(os._exit, [1, 1], errors="return"))
    next(left := view.map(time.sleep, [0.001] * 500))
    left.close()
    killed = view.submit(second := Gate(f"{gate.folder}2"))
    second.await_jobs()
    assert killed.kill() and view.submit(echo, 3).result() == 3
    assert isinstance(killed.exception(), mpqueue.JobKilled)


@pytest.mark.parametrize("inline", [False, True])
def test_an_item_whose_memory_cannot_be_told_fails_alone(make_pool, inline):
    view = make_pool(inline=inline).options(memory=lambda size: size if size != 2 else 1 / 0, max_running=1)

    async def read():
        return [each async for each in view.amap(echo, [1, 2, "big", -1, 5], errors="return")]

    first, *failures, last = asyncio.run(read())
    assert (first, last) == (1, 5)
    assert [type(each.error) for each in failures] == [ZeroDivisionError, TypeError, ValueError]


def test_wrong_settings_are_refused_at_the_call(pool):
    for name, value in [
        ("memory", -1), ("memory", "2GB"), ("memory", float("nan")), ("max_running", 0), ("max_running", 1.5),
        ("seed", -1), ("seed", "a"),
    ]:  # fmt: skip
        with pytest.raises((TypeError, ValueError), match=f"{name} must .* got {value!r}"):
            pool.options(**{name: value})
    with pytest.raises(ValueError, match="memory_budget"):
        mpqueue.Pool(memory_budget=0)
    with pytest.raises(TypeError, match="memory can be a function only with map"):
        pool.options(memory=len).submit(echo, "a")


def test_weights_share_the_memory():
    admission = Admission([3, 1])
    admission.budget, order = 1, []
    for number in range(80):
        admission.add(number, Line(number // 40, (), True), 1)
    while len(order) < 40:
        [job] = admission.admit(lambda _: True)
        order.append(job // 40)
        admission.release(job)
    assert order.count(0) == 30


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.none() | st.integers(0, 15))), st.randoms()
)
def test_every_job_is_admitted_once_and_within_the_limits(jobs, chance):
    outer, inner = Cap(3), Cap(1)
    admission, running, ended = Admission([2, 1]), [], []
    admission.budget = 10
    for number, (queue, depth, memory) in enumerate(jobs):
        admission.add(number, Line(queue, (outer, inner)[:depth], memory is not None), memory or 0)
    while running := running + list(admission.admit(lambda _: True)):
        sizes, depths = (
            [jobs[each][2] for each in running if jobs[each][2]],
            [jobs[each][1] for each in running],
        )
        assert sum(sizes) <= 10 or len(sizes) == 1
        assert depths.count(2) <= 1 and depths.count(1) + depths.count(2) <= 3
        ended.append(running.pop(chance.randrange(len(running))))
        admission.release(ended[-1])
    assert sorted(ended) == list(range(len(jobs)))
