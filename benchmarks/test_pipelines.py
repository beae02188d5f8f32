"""Pipelines on two workers, each against its peers in the same run. Add `-s` to see the figures."""

import io
import itertools
import multiprocessing.pool
import random
import sys
import time
import types
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import skimage
from PIL import Image

import mpqueue

WORKERS, PHOTOS, FETCH_SECONDS = 2, 200, 0.03
PHOTO = Path(skimage.__file__).with_name("data").joinpath("retina.jpg").read_bytes()


def fastest(subjects, rounds=3):
    """The best seconds of each subject. They take turns, and must agree on the result."""
    seconds, results = dict.fromkeys(subjects, float("inf")), []
    for _, (name, run) in itertools.product(range(rounds), subjects.items()):
        start = time.perf_counter()
        results.append(run())
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    print({name: round(each, 3) for name, each in seconds.items()})
    assert all(each == results[0] for each in results)
    return seconds


def fetch(number):
    time.sleep(FETCH_SECONDS)
    return PHOTO


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)).reduce(16))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pypeln forks beside its threads.
def test_a_source_a_fetch_decoding_and_a_reader_all_overlap(monkeypatch):
    # A library under pypeln imports this, only for its own version. setuptools no longer has it.
    monkeypatch.setitem(sys.modules, "pkg_resources", types.ModuleType("pkg_resources"))
    pypeln = pytest.importorskip("pypeln")
    with multiprocessing.get_context("fork").Pool(WORKERS) as standard, mpqueue.Pool(WORKERS) as pool:
        alone = fastest({"decoding": lambda: len(list(pool.map(decode, [PHOTO] * PHOTOS)))}, 2)["decoding"]
        pause = 0.9 * alone / PHOTOS  # A sleep takes a little longer than it is asked to.
        threads = int(FETCH_SECONDS / pause) + 1

        def source():
            for number in range(PHOTOS):
                time.sleep(pause)
                yield number

        def read(images):
            return [time.sleep(pause) or int(image.sum()) for image in images]

        def ours():
            return read(pool.pipeline(source()).map(fetch, threads=threads).map(decode))

        def with_pypeln():  # Unordered, which is its faster way.
            fetched = pypeln.thread.map(fetch, source(), workers=threads, maxsize=64)
            return read(pypeln.process.map(decode, fetched, workers=WORKERS, maxsize=64))

        def with_imap():  # Unlike an executor's `map`, this does not read the whole source first.
            with multiprocessing.pool.ThreadPool(threads) as fetchers:
                return read(standard.imap(decode, fetchers.imap(fetch, source())))

        seconds = fastest({"mpqueue": ours, "pypeln": with_pypeln, "imap": with_imap}, 2)
    assert seconds["mpqueue"] <= 1.15 * alone
    assert seconds["mpqueue"] == min(seconds.values())


def arrays(count, nbytes):
    array = np.empty(nbytes // 4, "float32")
    for number in range(count):
        array.fill(number)
        yield array


def test_three_steps_on_large_arrays_are_twice_as_fast_as_chained_maps():
    first, second, third = np.negative, np.abs, np.sqrt
    with mpqueue.Pool(WORKERS) as pool:

        def piped():
            return [
                each[0] for each in pool.pipeline(arrays(100, 6_000_000)).map(first).map(second).map(third)
            ]

        def chained():
            return [
                each[0] for each in pool.map(third, pool.map(second, pool.map(first, arrays(100, 6_000_000))))
            ]

        seconds = fastest({"pipeline": piped, "chained": chained})
    assert seconds["chained"] >= 2 * seconds["pipeline"]


def count_words(line):
    return Counter(line.lower().split())


def add(total, more):
    total.update(more)
    return total


def test_a_word_count_by_reduce_beats_the_plain_loop():
    words, weights = [f"word{n}" for n in range(5000)], [*itertools.accumulate(1 / n for n in range(1, 5001))]
    choices = random.Random(0).choices
    lines = [" ".join(choices(words, cum_weights=weights, k=40)) for _ in range(60_000)]

    def plain():
        total = Counter()
        for line in lines:
            add(total, count_words(line))
        return total

    with mpqueue.Pool(WORKERS) as pool:
        seconds = fastest(
            {"reduce": lambda: pool.pipeline(lines).map(count_words).reduce(add), "plain": plain}
        )
    assert seconds["plain"] >= 1.5 * seconds["reduce"]


def test_memory_is_flat_with_an_endless_source_and_a_slow_reader():
    me, used = psutil.Process(), []
    with mpqueue.Pool(WORKERS) as pool:
        for number, array in enumerate(
            pool.pipeline(arrays(1 << 62, 4_000_000)).map(np.copy, threads=4).map(np.negative)
        ):
            assert array[0] == -number
            time.sleep(0.01)
            if number % 25 == 0:
                used.append(sum(each.memory_full_info().pss for each in [me, *me.children(True)]) >> 20)
            if number == 300:
                break
    print(used, "MB")
    assert max(used[7:]) <= max(used[:7]) + 16
