"""What a checkpoint adds to a small item, how soon a finished map is found again, and its memory."""

import dataclasses
import os
import subprocess
import sys
from collections import deque

import pytest

import mpqueue
from benchmarks.ratios import medians, report, seconds  # noqa: F401

COUNT = 100_000


@dataclasses.dataclass
class Point:
    x: int
    y: float


def same(item):
    return item


def new_file(n, folder):
    name = f"photo-{n}.jpg"
    if not os.path.exists(text := os.path.join(folder, name)):
        os.close(os.open(text, os.O_CREAT))
    return folder / name


ITEMS = {
    "numbers": lambda n, _: n,
    "strings": lambda n, _: f"word {n}",
    "dataclasses": lambda n, _: Point(n, 0.5),
    "files": lambda n, folder: str(new_file(n, folder)),
    "paths": new_file,
}


@pytest.mark.parametrize("kind", ITEMS)
def test_small_items(kind, tmp_path, report):  # noqa: F811
    path = tmp_path / "kept"
    with mpqueue.Pool() as pool:

        def timed(**options):
            items = [ITEMS[kind](n, tmp_path) for n in range(COUNT)]  # A `Path` is slower at its first use.
            return seconds(lambda: deque(pool.map(same, items, **options), 0))

        def anew():
            path.unlink(missing_ok=True)
            return timed(checkpoint=path)

        plain, first, again = medians(3, timed, anew, lambda: timed(checkpoint=path))
    added = (first - plain) / COUNT * 1e6
    report(f"{added:.1f} µs more for each item; {COUNT:,} found in {again:.2f} s")
    assert added <= 20
    assert again < 2


PEAK = """
import collections, resource, sys, mpqueue
with mpqueue.Pool() as pool:
    collections.deque(pool.map(abs, range(int(sys.argv[1])), checkpoint=sys.argv[2]), 0)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10))
"""


def test_memory_is_flat(tmp_path, report):  # noqa: F811
    def peaks(count):
        command = [sys.executable, "-c", PEAK, str(count), tmp_path / str(count)]
        return [int(subprocess.check_output(command)) for _ in ("first", "again")]

    few, many = peaks(2 * COUNT), peaks(10 * COUNT)
    report(
        f"the caller's peak in a first and a second run: {few} MB for 200,000 items, {many} MB for a million"
    )
    assert max(many) < 1.25 * max(few)
