"""What is measured, and against whom."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from mpqueue._cli.bench import items, jobs, subjects, workloads
from mpqueue._cli.bench.subjects import Joblib, Mpqueue, StandardExecutor, StandardPool, Subject

EVERY_PEER = subjects.SUBJECTS[1:]
SUBMITTERS = tuple(peer for peer in EVERY_PEER if peer is not Joblib)
_NAMES = {"numpy": "NumPy", "PIL": "Pillow", "cv2": "OpenCV"}
_NAMES |= {"skimage": "scikit-image", "sklearn": "scikit-learn"}


class BenchRow(NamedTuple):
    name: str
    title: str
    unit: str
    workload: workloads.Workload
    peers: tuple[type[Subject], ...]
    higher_is_better: bool = True
    needs: tuple[str, ...] = ()
    peers_environment: tuple[tuple[str, str], ...] = ()

    @property
    def subjects(self) -> tuple[type[Subject], ...]:
        return (Mpqueue, *self.peers)

    def missing(self) -> list[str]:
        """The libraries that the workload needs, and that are not installed."""
        return [_NAMES.get(module, module) for module in self.needs if find_spec(module) is None]


# A row leaves out the peers that do not lead in it, since they would only make the run longer.
_MAPPERS = (StandardExecutor, StandardPool, *subjects.THREADS)
_STREAMERS = (subjects.Loky, Joblib, subjects.Mpire)
_NUMPY = ("numpy",)


def _round_trip(name: str, title: str, workload: workloads.Workload, needs: tuple[str, ...] = ()) -> BenchRow:
    return BenchRow(name, f"round trip: {title}", "µs", workload, (*_MAPPERS, subjects.Pebble), False, needs)


def _array_round_trip(kilobytes: int) -> BenchRow:
    workload = partial(workloads.array_round_trip, nbytes=1024 * kilobytes)
    return _round_trip(f"array-{kilobytes}k", f"a {kilobytes} KB array", workload, _NUMPY)


def _map(name: str, title: str, make: items.Maker, count: int, needs: tuple[str, ...] = ()) -> BenchRow:
    workload = partial(workloads.map_real_items, make=make, count=count)
    return BenchRow(name, f"map: {title}", "items/s", workload, _MAPPERS, needs=needs)


def _real(library: str, job: subjects.Job, count: int, megapixels: int) -> BenchRow:
    """`count` photos of 12 megapixels take a second or two."""
    name, peers = _NAMES.get(library, library), (StandardPool, *subjects.THREADS)
    workload = partial(workloads.real_jobs, job=job, megapixels=megapixels, count=count * 12 // megapixels)
    row = BenchRow(f"{name.lower()}-{megapixels}", f"{name}: {megapixels} MP", "photos/s", workload, peers)
    one_thread = ("OMP_NUM_THREADS", "1"), ("OPENCV_FOR_THREADS_NUM", "1")
    return row._replace(needs=tuple(sorted({library, "PIL", "numpy"})), peers_environment=one_thread)


_REAL = [
    ("PIL", jobs.resize, 16),
    ("numpy", jobs.normalise, 16),
    ("cv2", jobs.edges, 16),
    ("skimage", jobs.segment, 8),
    ("pandas", jobs.tabulate, 8),
]
GLIBC = ("MALLOC_MMAP_THRESHOLD_", str(320 << 20)), ("MALLOC_TRIM_THRESHOLD_", str(2 << 30))
REAL_JOBS = tuple(_real(*each, megapixels) for each in _REAL for megapixels in (2, 12))
TUNED = _real(*_REAL[1], 12)._replace(name="tuned", title="NumPy: 12 MP, tuned peer", peers_environment=GLIBC)
ROWS = (
    BenchRow("submit", "submit: empty jobs", "jobs/s", workloads.submit, SUBMITTERS),
    _round_trip("round-trip", "an empty job", workloads.round_trip),
    _array_round_trip(1),
    _array_round_trip(10),
    BenchRow("map", "map: integers", "items/s", workloads.map_items, (StandardPool, subjects.Mpire)),
    _map("paths", "Paths", items.paths, 20_000),
    _map("dicts", "small dicts", items.dicts, 40_000),
    _map("dataclasses", "dataclasses", items.records, 20_000),
    _map("rows", "512-byte array rows", items.array_rows, 10_000, _NUMPY),
    _map("vectors", "dicts of 1 KB vectors", items.vectors, 10_000, _NUMPY),
    _map("tiles", "12 KB tiles", items.tiles, 2000, _NUMPY),
    _map("views", "12 KB tiles, as views", items.tile_views, 2000, _NUMPY),
    _map("large-tiles", "200 KB tiles", partial(items.tiles, side=256), 300, _NUMPY),
    _map("images", "1-megapixel images", items.images, 24, ("numpy", "PIL")),
    BenchRow("frames", "map: 4K frames, streamed", "frames/s", workloads.frames, _STREAMERS, needs=_NUMPY),
    BenchRow("shared", "map: shared 4K frames", "frames/s", workloads.shared_frames, (Joblib,), needs=_NUMPY),
    BenchRow(
        "20us", "speed-up: 20 µs jobs", "times", partial(workloads.even_jobs, microseconds=20), _MAPPERS
    ),
    BenchRow("skewed", "speed-up: skewed jobs", "times", workloads.skewed_jobs, _MAPPERS),
    BenchRow("script", "a whole script of one job", "ms", workloads.whole_script, (StandardExecutor,), False),
)
ALL_ROWS = (*REAL_JOBS, TUNED, *ROWS)
