"""Random pipelines give what the nested loops would, under failures, kills and resumes."""

import contextlib
import itertools
import operator
import os
from functools import partial
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpqueue
from tests.pipeline.random_steps import call, call_each, in_list
from tests.programs import EXHAUSTIVE

OPTIONS = [
    {},
    {},
    {},
    {"threads": 3},
    {"batch": 3},
    {"batch": 4, "threads": 2},
    {"block": True},
    {"max_running": 1},
]
STEPS = st.lists(
    st.tuples(
        st.sampled_from(["map", "filter", "flat_map"]),
        st.sampled_from(OPTIONS),
        st.sampled_from([None, None, "raise", "kill"]),
    ),
    max_size=4,
)


def build(pool, source, steps):
    pipeline = pool.pipeline(source)
    for number, (kind, options, fault) in enumerate(steps):
        fn = partial(call, kind, fault, os.getpid())
        fn = partial(call_each, fn) if "batch" in options else fn
        pipeline = getattr(pipeline, kind)(fn, name=str(number), **options)
    return pipeline


def loops(value, steps, number=0):
    """Yields the results, and in place of a value that fails, the name of its step."""
    if number == len(steps):
        yield value
        return
    kind, _, fault = steps[number]
    try:
        result = call(kind, fault, os.getpid(), value)
    except ValueError:
        yield str(number)
        return
    for each in result if kind == "flat_map" else [result] if kind == "map" else [value] * bool(result):
        yield from loops(each, steps, number + 1)


@pytest.mark.parametrize("inline", [False, True])
def test_a_pipeline_gives_what_the_nested_loops_would(make_pool, tmp_path, inline):
    pool, files = make_pool(inline=inline), (tmp_path / f"{n}.ckpt" for n in itertools.count())

    @settings(max_examples=300 if EXHAUSTIVE else 50)
    @given(
        STEPS,
        st.lists(st.integers(0, 40), max_size=14),
        st.booleans(),
        st.booleans(),
        st.none() | st.integers(0, 6),
        st.sampled_from([1, 3000, 64 << 20]),
    )
    def check(steps, items, ordered, read_ahead, stop_after, memory):
        pipeline, expected = build(pool, items, steps), []
        for index, item in enumerate(items):
            results = list(loops(item, steps))
            failed = [each for each in results if type(each) is str]
            expected += [(item, (index, failed))] if failed else [(item, each) for each in results]
        options = {"errors": "return", "with_input": True, "read_ahead": read_ahead, "timeout": 30}
        with mock.patch("mpqueue._pool.pipeline.flow.AHEAD_BYTES", memory):
            if stop_after is not None:
                options["checkpoint"] = next(files)
                with contextlib.closing(pipeline.run(**options)) as results:
                    list(itertools.islice(results, stop_after))
            got = list(pipeline.run(ordered=ordered, **options))
            if not any(type(result) is tuple for _, result in expected):
                folded = pipeline.map(in_list).reduce(operator.iadd, initial=[], timeout=30)
                assert folded == [result for _, result in expected]
        for at, (item, result) in enumerate(got):
            if isinstance(result, mpqueue.Failure):
                failed = [each for each in loops(items[result.index], steps) if type(each) is str]
                assert result.item == item and result.step in failed
                got[at] = item, (result.index, failed)
        assert got == expected if ordered else sorted(got, key=repr) == sorted(expected, key=repr)

    check()
