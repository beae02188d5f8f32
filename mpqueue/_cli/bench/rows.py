"""What is measured, against whom, and how far ahead mpqueue aims to be."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from mpqueue._cli.bench import workloads
from mpqueue._cli.bench.subjects import (
    SUBJECTS,
    Joblib,
    Mpire,
    Mpqueue,
    StandardExecutor,
    StandardPool,
    Subject,
)

LEVEL = 0.97
"""The ratio that counts as level: two samples of one subject differ by about this much."""

EVERY_PEER = SUBJECTS[1:]
SUBMITTERS = tuple(peer for peer in EVERY_PEER if peer is not Joblib)
_DISTRIBUTIONS = {"numpy": "NumPy", "PIL": "Pillow", "skimage": "scikit-image", "sklearn": "scikit-learn"}


class Row(NamedTuple):
    name: str
    title: str
    unit: str
    workload: workloads.Workload
    peers: tuple[type[Subject], ...]
    target: float | None = None
    """The least ratio to the best peer. A ratio above 1 always means that mpqueue is ahead."""
    bound: float | None = None
    """The worst that mpqueue's own figure may be."""
    higher_is_better: bool = True
    needs: tuple[str, ...] = ()

    @property
    def subjects(self) -> tuple[type[Subject], ...]:
        return (Mpqueue, *self.peers)

    def missing(self) -> list[str]:
        """The libraries that the workload needs, and that are not installed."""
        return [_DISTRIBUTIONS.get(module, module) for module in self.needs if find_spec(module) is None]


def _submit(name: str, title: str, workload: workloads.Workload, target: float) -> Row:
    return Row(name, f"submit: {title}", "jobs/s", workload, SUBMITTERS, target)


def _speed_up(name: str, title: str, workload: workloads.Workload, needs: tuple[str, ...] = ()) -> Row:
    return Row(name, f"speed-up of map: {title}", "times", workload, EVERY_PEER, LEVEL, 1.85, needs=needs)


def _cold_start(stage: str, title: str) -> Row:
    workload = partial(workloads.cold_start, stage=stage)
    return Row(stage, title, "ms", workload, (StandardExecutor,), 1 / 1.5, higher_is_better=False)


ROWS = (
    _submit("submit", "a module's function", workloads.submit, 6),
    _submit("script", "a script's function", partial(workloads.submit_from_script, function="echo"), 6),
    _submit("closure", "a closure (peers: a partial)", workloads.submit_closure, 3),
    _submit(
        "settings",
        "a function that reads settings",
        partial(workloads.submit_from_script, function="scale"),
        3,
    ),
    _submit("policies", "all policies on (peers: none)", workloads.submit_with_policies, 2),
    Row(
        "round-trip",
        "round trip of one job",
        "µs",
        workloads.round_trip,
        SUBMITTERS,
        6,
        higher_is_better=False,
    ),
    _submit("package", "a function that reaches 200 others", workloads.submit_from_package, 1),
    Row(
        "large-burst",
        "submit: a function that reads large globals",
        "jobs/s",
        workloads.burst_with_large_globals,
        (StandardExecutor,),
        4,
        needs=("numpy",),
    ),
    Row(
        "large-round-trip",
        "round trip: a function that reads large globals",
        "µs",
        workloads.round_trip_with_large_globals,
        (StandardExecutor,),
        1,
        higher_is_better=False,
        needs=("numpy",),
    ),
    Row("map", "map: batches sized by the pool", "items/s", workloads.map_items, (Joblib, Mpire), 4),
    Row(
        "chunksize",
        "map: with chunksize",
        "items/s",
        partial(workloads.map_items, chunks=8),
        (StandardPool,),
        1,
    ),
    Row("frames", "4K frames there and back", "frames/s", workloads.frames, EVERY_PEER, 4, needs=("numpy",)),
    Row(
        "shared",
        "shared 4K frames (peers: copies)",
        "frames/s",
        workloads.shared_against_copies,
        EVERY_PEER,
        50,
        needs=("numpy",),
    ),
    Row(
        "memmap",
        "shared 4K frames (joblib: a memmap)",
        "frames/s",
        workloads.shared_frames,
        (Joblib,),
        1,
        needs=("numpy",),
    ),
    _speed_up("20us", "20 µs jobs", partial(workloads.even_jobs, microseconds=20)),
    _speed_up("100us", "100 µs jobs", partial(workloads.even_jobs, microseconds=100)),
    _speed_up("skewed", "skewed jobs", workloads.skewed_jobs),
    _speed_up("photos", "thumbnails of real photos", workloads.photos, needs=("PIL", "skimage")),
    Row(
        "shortest",
        "shortest job that submit speeds up 1.5 times",
        "µs",
        workloads.shortest_job,
        SUBMITTERS,
        5,
        higher_is_better=False,
    ),
    _cold_start("start", "from Pool() to the first result"),
    _cold_start("import", "importing the pool"),
    Row(
        "memory",
        "memory of map for ten times the input",
        "times",
        workloads.memory_growth,
        (StandardExecutor, StandardPool),
        bound=1.1,
        higher_is_better=False,
    ),
)
