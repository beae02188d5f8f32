"""What following the caller's state adds to a `map`."""

import importlib
import sys

import numpy as np

import mpqueue
from benchmarks.ratios import medians, report, seconds  # noqa: F401

WEIGHTS = None


def echo(item):
    return item


def weigh(item):
    return float(WEIGHTS[item])


def by_name(item):
    return importlib.import_module("project.part0").step0(item)


def test_a_read_only_array_of_400_mb(monkeypatch, report):  # noqa: F811
    (weights := np.ones(50_000_000)).flags.writeable = False
    monkeypatch.setitem(globals(), "WEIGHTS", weights)
    with mpqueue.Pool(2) as pool:
        timed = lambda fn: seconds(lambda: list(pool.map(fn, range(4))))  # noqa: E731
        without, reading = medians(200, lambda: timed(echo), lambda: timed(weigh))
    report(f"{(reading - without) * 1e3:.2f} ms more for each map")
    assert reading - without < 0.001


def test_a_project_of_16_000_functions_that_imports_by_name(tmp_path, monkeypatch, report):  # noqa: F811
    (tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for part in range(500):
        steps = (
            f"def step{n}(x):\n    return x if x >= LIMITS['least'] else step{n + 1}(x)\n" for n in range(32)
        )
        (tmp_path / "project" / f"part{part}.py").write_text("LIMITS = {'least': 0}\n" + "".join(steps))
    try:
        for part in range(500):
            importlib.import_module(f"project.part{part}")
        with mpqueue.Pool(2) as pool:
            timed = lambda: seconds(lambda: list(pool.map(by_name, range(4))))  # noqa: E731
            first, [later] = timed(), medians(9, timed)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
            del sys.modules[name]
    report(f"{first:.3f} s for the first map, and {later:.3f} s for later ones")
    assert first < 0.3 and later < 0.1
