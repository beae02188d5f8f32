"""What is measured, and against whom."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from mpqueue._cli.bench import items, workloads
from mpqueue._cli.bench.subjects import (
    SUBJECTS,
    THREADS,
    Joblib,
    Loky,
    Mpire,
    Mpqueue,
    Pebble,
    StandardExecutor,
    StandardPool,
    Subject,
)

EVERY_PEER = SUBJECTS[1:]
SUBMITTERS = tuple(peer for peer in EVERY_PEER if peer is not Joblib)
_DISTRIBUTIONS = {"numpy": "NumPy", "PIL": "Pillow", "skimage": "scikit-image", "sklearn": "scikit-learn"}


class Row(NamedTuple):
    name: str
    title: str
    unit: str
    workload: workloads.Workload
    peers: tuple[type[Subject], ...]
    higher_is_better: bool = True
    needs: tuple[str, ...] = ()

    @property
    def subjects(self) -> tuple[type[Subject], ...]:
        return (Mpqueue, *self.peers)

    def missing(self) -> list[str]:
        """The libraries that the workload needs, and that are not installed."""
        return [_DISTRIBUTIONS.get(module, module) for module in self.needs if find_spec(module) is None]


# A row leaves out the peers that do not lead in it, since they would only make the run longer.
_MAPPERS = (StandardExecutor, StandardPool, *THREADS)
_NUMPY = ("numpy",)


def _round_trip(name: str, title: str, workload: workloads.Workload, needs: tuple[str, ...] = ()) -> Row:
    return Row(name, f"round trip: {title}", "µs", workload, (*_MAPPERS, Pebble), False, needs)


def _array_round_trip(kilobytes: int) -> Row:
    workload = partial(workloads.array_round_trip, nbytes=1024 * kilobytes)
    return _round_trip(f"array-{kilobytes}k", f"a {kilobytes} KB array", workload, _NUMPY)


def _map(name: str, title: str, make: items.Maker, count: int, needs: tuple[str, ...] = ()) -> Row:
    workload = partial(workloads.map_real_items, make=make, count=count)
    return Row(name, f"map: {title}", "items/s", workload, _MAPPERS, needs=needs)


def _speed_up(name: str, title: str, workload: workloads.Workload, needs: tuple[str, ...] = ()) -> Row:
    return Row(name, f"speed-up: {title}", "times", workload, _MAPPERS, needs=needs)


ROWS = (
    Row("submit", "submit: empty jobs", "jobs/s", workloads.submit, SUBMITTERS),
    _round_trip("round-trip", "an empty job", workloads.round_trip),
    _array_round_trip(1),
    _array_round_trip(10),
    Row("map", "map: integers", "items/s", workloads.map_items, (StandardPool, Mpire)),
    _map("paths", "Paths", items.paths, 20_000),
    _map("dicts", "small dicts", items.dicts, 40_000),
    _map("dataclasses", "dataclasses", items.records, 20_000),
    _map("rows", "512-byte array rows", items.array_rows, 10_000, _NUMPY),
    _map("vectors", "dicts of 1 KB vectors", items.vectors, 10_000, _NUMPY),
    _map("tiles", "12 KB tiles", items.tiles, 2000, _NUMPY),
    _map("views", "12 KB tiles, as views", items.tile_views, 2000, _NUMPY),
    _map("large-tiles", "200 KB tiles", partial(items.tiles, side=256), 300, _NUMPY),
    _map("images", "1-megapixel images", items.images, 24, ("numpy", "PIL")),
    Row(
        "frames",
        "map: 4K frames, streamed",
        "frames/s",
        workloads.frames,
        (Loky, Joblib, Mpire),
        needs=_NUMPY,
    ),
    Row("shared", "map: shared 4K frames", "frames/s", workloads.shared_frames, (Joblib,), needs=_NUMPY),
    _speed_up("20us", "20 µs jobs", partial(workloads.even_jobs, microseconds=20)),
    _speed_up("skewed", "skewed jobs", workloads.skewed_jobs),
    _speed_up("photos", "photo thumbnails", workloads.photos, needs=("PIL", "skimage")),
    Row("script", "a whole script of one job", "ms", workloads.whole_script, (StandardExecutor,), False),
)
