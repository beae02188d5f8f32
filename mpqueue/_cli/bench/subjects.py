"""mpqueue and its peers behind one interface, each set up as its manual advises for speed.

Each loop is written out in its subject's own calls, so that no adapter is timed with a job.
"""

from __future__ import annotations

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

WORKERS = 2

Job = Callable[[Any], Any]


class Subject:
    """An open pool. The methods here suit an `Executor`."""

    name: str
    package: str
    pool: Any

    def __init__(self, workers: int = WORKERS) -> None:
        raise NotImplementedError

    def __enter__(self) -> Subject:
        self.pool.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.pool.__exit__(*error)

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.package) is not None

    def submit_all(self, job: Job, items: Iterable[object]) -> list[Any]:
        """Submit a job for each item, then read the results."""
        submit = self.pool.submit
        return [future.result() for future in [submit(job, item) for item in items]]

    def call_each(self, job: Job, items: Iterable[object]) -> list[Any]:
        """Wait for each job's result before submitting the next."""
        submit = self.pool.submit
        return [submit(job, item).result() for item in items]

    def map(self, job: Job, items: Iterable[object], chunksize: int | None) -> list[Any]:
        """With no `chunksize`, the pool sizes its own batches, if it can."""
        return list(self.stream(job, items, chunksize))

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        results: Iterable[object] = self.pool.map(job, items, chunksize=chunksize)
        return results

    def shared_zeros(self, shape: tuple[int, ...]) -> Any:
        """An array of bytes that reaches jobs with no copy, where the pool has such a thing."""
        raise NotImplementedError


class Mpqueue(Subject):
    name = package = "mpqueue"

    def __init__(self, workers: int = WORKERS, **policies: Any) -> None:
        from mpqueue import Pool

        self.pool = Pool(workers, **policies)

    def shared_zeros(self, shape: tuple[int, ...]) -> Any:
        return self.pool.share(shape=shape, dtype="uint8")


class StandardExecutor(Subject):
    name, package = "ProcessPoolExecutor", "concurrent"

    def __init__(self, workers: int = WORKERS) -> None:
        from concurrent.futures import ProcessPoolExecutor

        self.pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


class Threads(Subject):
    name, package = "ThreadPoolExecutor", "concurrent"

    def __init__(self, workers: int = WORKERS) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.pool = ThreadPoolExecutor(workers)

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        """Its own `map` ignores `chunksize`."""
        rest = iter(items)
        chunks = iter(lambda: list(itertools.islice(rest, chunksize or 1)), [])
        return itertools.chain.from_iterable(self.pool.map(lambda chunk: list(map(job, chunk)), chunks))


class StandardPool(Subject):
    name, package = "multiprocessing.Pool", "multiprocessing"

    def __init__(self, workers: int = WORKERS) -> None:
        self.pool = multiprocessing.get_context("fork").Pool(workers)

    def submit_all(self, job: Job, items: Iterable[object]) -> list[Any]:
        submit = self.pool.apply_async
        return [result.get() for result in [submit(job, (item,)) for item in items]]

    def call_each(self, job: Job, items: Iterable[object]) -> list[Any]:
        submit = self.pool.apply_async
        return [submit(job, (item,)).get() for item in items]

    def map(self, job: Job, items: Iterable[object], chunksize: int | None) -> list[Any]:
        results: list[Any] = self.pool.map(job, items, chunksize)
        return results

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        results: Iterable[object] = self.pool.imap(job, items, chunksize)
        return results


class Loky(Subject):
    name = package = "loky"

    def __init__(self, workers: int = WORKERS) -> None:
        from loky import ProcessPoolExecutor

        self.pool = ProcessPoolExecutor(workers)


class Joblib(Subject):
    """Has no `submit`. One `Parallel` is kept open, so that its workers are reused."""

    name = package = "joblib"

    def __init__(self, workers: int = WORKERS) -> None:
        from joblib import Parallel

        self.pool = Parallel(workers, return_as="generator")

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        self.pool.batch_size = chunksize or "auto"
        self.pool.pre_dispatch = "all" if chunksize else "2 * n_jobs"  # it sizes batches by early results
        # These triples are what `delayed` makes, at several times the cost.
        results: Iterable[object] = self.pool((job, (item,), {}) for item in items)
        return results

    def shared_zeros(self, shape: tuple[int, ...]) -> Any:
        from numpy import memmap

        return memmap("shared", "uint8", "w+", shape=shape)  # a trial works in a temporary folder


class Pebble(Subject):
    name = package = "pebble"

    def __init__(self, workers: int = WORKERS) -> None:
        from pebble import ProcessPool

        self.pool = ProcessPool(workers, context=multiprocessing.get_context("fork"))

    def submit_all(self, job: Job, items: Iterable[object]) -> list[Any]:
        submit = self.pool.schedule
        return [future.result() for future in [submit(job, (item,)) for item in items]]

    def call_each(self, job: Job, items: Iterable[object]) -> list[Any]:
        submit = self.pool.schedule
        return [submit(job, (item,)).result() for item in items]

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        results: Iterable[object] = self.pool.map(job, items, chunksize=chunksize).result()
        return results


class Mpire(StandardPool):
    name = package = "mpire"

    def __init__(self, workers: int = WORKERS) -> None:
        from mpire.pool import WorkerPool

        self.pool = WorkerPool(workers, start_method="fork", keep_alive=True)

    def map(self, job: Job, items: Iterable[object], chunksize: int | None) -> list[Any]:
        results: list[Any] = self.pool.map(job, items, chunk_size=chunksize, concatenate_numpy_output=False)
        return results

    def stream(self, job: Job, items: Iterable[object], chunksize: int | None) -> Iterable[Any]:
        results: Iterable[object] = self.pool.imap(job, items, chunk_size=chunksize)
        return results


THREADS = () if getattr(sys, "_is_gil_enabled", lambda: True)() else (Threads,)
"""Threads are a peer only where they can use several cores."""
SUBJECTS: tuple[type[Subject], ...] = (
    Mpqueue,
    StandardExecutor,
    StandardPool,
    Loky,
    Joblib,
    Pebble,
    Mpire,
    *THREADS,
)
