"""The rows of `mpqueue bench`, and those that hold the pool's mechanisms to their cost."""

from functools import partial

import pytest

from benchmarks import pool_workloads as workloads
from benchmarks.targets import LEVEL, Target
from mpqueue._cli.bench.rows import EVERY_PEER, ROWS, SUBMITTERS, BenchRow
from mpqueue._cli.bench.subjects import Joblib, Mpire, StandardExecutor, StandardPool
from mpqueue._cli.bench.workloads import even_jobs, map_items
from mpqueue._compiled import IN_USE

pytestmark = pytest.mark.timeout(0)  # each trial has a limit of its own


def by_form(compiled, pure):
    return compiled if IN_USE else pure


SPEED_UP = (LEVEL, 1.85)
BENCH = {
    "submit": (by_form(12, 6),),
    "round-trip": (by_form(20, 6),),
    "array-1k": (5,),
    "array-10k": (5,),
    "map": (1,),
    "paths": (by_form(1.5, 1),),
    "dicts": (by_form(1.5, 1),),
    "dataclasses": (by_form(1.5, 1),),
    "rows": (2,),
    "vectors": (1.5,),
    "tiles": (3,),
    "views": (3,),
    "large-tiles": (3,),
    "images": (3,),
    "frames": (7,),
    "shared": (1,),
    "20us": SPEED_UP,
    "skewed": SPEED_UP,
    "script": (0.7,),
}
EXECUTOR = (StandardExecutor,)
STANDARD = (StandardExecutor, StandardPool)
NUMPY = ("numpy",)


def submit(name, title, workload, ratio, peers=SUBMITTERS, needs=()):
    return Target(
        BenchRow(f"submit-{name}", f"submit: {title}", "jobs/s", workload, peers, needs=needs), ratio
    )


def from_script(function):
    return partial(workloads.submit_from_script, function=function)


def mapped(name, title, workload, peers=(), ratio=None, needs=()):
    return Target(BenchRow(f"map-{name}", f"map: {title}", "items/s", workload, peers, needs=needs), ratio)


def short_maps(name, title, workload):
    return Target(
        BenchRow(f"map-{name}", f"16 short items, again and again: {title}", "maps/s", workload, STANDARD),
        1.5,
    )


def cost(name, title, unit, workload, peers, ratio=None, bound=None, needs=()):
    return Target(BenchRow(name, title, unit, workload, peers, False, needs), ratio, bound)


PLAIN_MAP = mapped("sized", "batches sized by their time", map_items, (Joblib, Mpire), 4)
POLICY_MAP = mapped("policies", "with retries, a time limit and an id", workloads.map_with_policies)
TARGETS = [
    *(Target(row, *BENCH[row.name]) for row in ROWS),
    submit("script", "a script's function", from_script("echo"), 6),
    submit("closure", "a closure (peers: a partial)", workloads.submit_closure, 3),
    submit("settings", "a function that reads settings", from_script("scale"), 3),
    submit("policies", "all policies on (peers: none)", workloads.submit_with_policies, by_form(5, 2)),
    submit("package", "a function that reaches 200 others", workloads.submit_from_package, 1),
    submit(
        "large", "a function that reads large globals", workloads.burst_with_large_globals, 4, EXECUTOR, NUMPY
    ),
    cost(
        "large-round-trip",
        "round trip: a function that reads large globals, with follow=False",
        "µs",
        workloads.round_trip_with_large_globals,
        EXECUTOR,
        1,
        needs=NUMPY,
    ),
    PLAIN_MAP,
    POLICY_MAP,
    mapped("groups", "a DataFrame's groups", workloads.map_groups, STANDARD, 0.9, ("pandas",)),
    mapped("individuals", "DEAP's individuals", workloads.map_individuals, STANDARD, 0.9, ("deap",)),
    mapped("nested", "nested records of libraries' objects", workloads.map_nested_records, STANDARD, 0.8),
    short_maps("short", "Pool", workloads.short_maps),
    short_maps("short-drop-in", "the multiprocessing interface", partial(workloads.short_maps, drop_in=True)),
    mapped("chunksize", "with chunksize", partial(map_items, chunks=8), (StandardPool,), 1),
    Target(
        BenchRow(
            "copies",
            "shared 4K frames (peers: copies)",
            "frames/s",
            workloads.shared_against_copies,
            EVERY_PEER,
            needs=NUMPY,
        ),
        50,
    ),
    Target(
        BenchRow("100us", "speed-up: 100 µs jobs", "times", partial(even_jobs, microseconds=100), EVERY_PEER),
        *SPEED_UP,
    ),
    cost(
        "shortest",
        "shortest job that submit speeds up 1.5 times",
        "µs",
        workloads.shortest_job,
        SUBMITTERS,
        5,
        bound=by_form(16, None),
    ),
    cost(
        "start",
        "from Pool() to the first result",
        "ms",
        partial(workloads.cold_start, stage="start"),
        EXECUTOR,
        1 / 1.5,
    ),
    cost(
        "import", "importing the pool", "ms", partial(workloads.cold_start, stage="import"), EXECUTOR, 1 / 1.5
    ),
    cost(
        "memory",
        "memory of map for ten times the input",
        "times",
        workloads.memory_growth,
        (StandardExecutor, StandardPool),
        bound=1.1,
    ),
]


def test_row(target, subject, hold_to_target):
    hold_to_target(target, subject)


def test_a_map_with_policies_keeps_a_tenth_of_its_speed(measure):
    plain, with_policies = (measure(target.row).values["mpqueue"] for target in (PLAIN_MAP, POLICY_MAP))
    assert with_policies >= plain / 10
