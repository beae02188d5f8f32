"""The measurements. Each takes one sample of one subject, in a process of its own (see `trial`)."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from mpqueue._cli.bench import jobs
from mpqueue._cli.bench.items import Maker, arrays, equal, save_photo
from mpqueue._cli.bench.subjects import WORKERS, Job, Mpqueue, StandardExecutor, StandardPool, Subject
from mpqueue._cli.bench.timing import Effort, Sample, WrongResult, expect, median_time, rate

FRAME_SHAPE = (2160, 3840, 3)


@contextmanager
def warm(
    subject: type[Subject], job: Job = jobs.echo, item: object = 0, workers: int = WORKERS
) -> Iterator[Subject]:
    """An open pool whose workers have started, and imported what the job needs."""
    with subject(workers) as pool:
        pool.map(time.sleep, [0.002] * 4 * workers, 1)
        pool.map(job, [item] * 2 * workers, 1)
        yield pool


def real_jobs(subject: type[Subject], effort: Effort, job: Job, megapixels: int, count: int) -> Sample:
    """From making the pool to closing it. Until then this process frees nothing large, which would tune glibc."""
    with StandardPool(1) as maker:
        tiny, photo = maker.call_each(save_photo, [0.01, megapixels])
    job(tiny)  # These two lines import what a script would have at its top.
    exec(OPENINGS.get(subject, [""])[0], {})
    photos, start = [photo] * effort.size(count, least=max(count // 4, 2 * WORKERS)), time.perf_counter()
    with subject(WORKERS) as pool:
        results = pool.map(partial(jobs.with_peak_memory, job), photos, None if subject is Mpqueue else 1)
    sample = rate(len(photos), time.perf_counter() - start)
    expect([job(photo)] * len(photos))([result[0] for result in results])
    return sample._replace(memory=max(result[1] for result in results))


# Empty jobs


def submit(subject: type[Subject], effort: Effort, job: Job = jobs.echo, workers: int = WORKERS) -> Sample:
    items = range(effort.size(10_000))
    check = expect([job(item) for item in items])
    with warm(subject, job, workers=workers) as pool:
        return rate(len(items), median_time(lambda: pool.submit_all(job, items), check, effort.seconds))


def round_trip(subject: type[Subject], effort: Effort, job: Job = jobs.echo) -> Sample:
    items = range(effort.size(1000))
    check = expect([job(item) for item in items])
    with warm(subject, job) as pool:
        seconds = median_time(lambda: pool.call_each(job, items), check, effort.seconds)
    return Sample(seconds / len(items) * 1e6, seconds / len(items))


def map_items(subject: type[Subject], effort: Effort, chunks: int | None = None) -> Sample:
    items = range(effort.size(1_000_000 if chunks else 400_000))
    chunksize = len(items) // chunks if chunks else None
    with warm(subject) as pool:
        batch = partial(pool.map, jobs.echo, items, chunksize)
        return rate(len(items), median_time(batch, expect(list(items)), effort.seconds))


# Real items


def _expect_items(wanted: Sequence[object]) -> Callable[[Sequence[object]], None]:
    def check(results: Sequence[object]) -> None:
        if len(results) != len(wanted) or not all(map(equal, results, wanted)):
            raise WrongResult(f"expected {wanted[:1]!r:.80} and so on, got {results[:1]!r:.80}")

    return check


def map_real_items(subject: type[Subject], effort: Effort, make: Maker, count: int) -> Sample:
    """Peers get the better of the chunks that `multiprocessing.Pool.map` chooses, and far smaller ones."""
    items = make(effort.size(count, least=count // 4))
    check, chunk = _expect_items(items), math.ceil(len(items) / (4 * WORKERS))
    sizes = [None] if subject is Mpqueue else [chunk, math.ceil(chunk / 16)]
    with warm(subject, item=items[0]) as pool:
        batches = [partial(pool.map, jobs.echo, items, size) for size in sizes]
        check(batches[0]())
        seconds = min(median_time(batch, check, effort.seconds / len(batches)) for batch in batches)
    return rate(len(items), seconds)


def array_round_trip(subject: type[Subject], effort: Effort, nbytes: int) -> Sample:
    items = arrays(effort.size(500, least=100), nbytes)
    with warm(subject, item=items[0]) as pool:
        batch = partial(pool.call_each, jobs.echo, items)
        seconds = median_time(batch, _expect_items(items), effort.seconds) / len(items)
    return Sample(seconds * 1e6, seconds)


# Large values


def frames(subject: type[Subject], effort: Effort) -> Sample:
    """4K frames go to a job, which writes to them, and are read and dropped one by one as they come back."""
    import numpy as np

    picture = np.resize(np.arange(251, dtype=np.uint8), FRAME_SHAPE)
    sent = [picture, picture + 1]
    wanted = [jobs.stamp(frame.copy()) for frame in sent]

    def stream(count: int, step: int) -> list[bool]:
        # New views, or joblib would take them for arrays that it has sent already.
        source = (sent[index % 2][:] for index in range(count))
        results = pool.stream(jobs.stamp, source, None if subject is Mpqueue else 1)
        return [
            np.array_equal(frame.ravel()[::step], wanted[index % 2].ravel()[::step])
            for index, frame in enumerate(results)
        ]

    count = effort.size(16, least=2 * WORKERS)
    with warm(subject, jobs.stamp, picture[:1]) as pool:
        expect([True] * WORKERS)(stream(WORKERS, step=1))
        # On the clock, one byte in each page is compared, since comparing all takes as long as sending.
        return rate(count, median_time(partial(stream, count, 4096), expect([True] * count), effort.seconds))


def shared_frames(subject: type[Subject], effort: Effort) -> Sample:
    """The same with one frame in shared memory: each job gets a view that starts a line further down."""
    import numpy as np

    def batch() -> list[Any]:
        return pool.map(jobs.stamp, views, None if subject is Mpqueue else len(views) // (4 * WORKERS))

    def check(results: list[Any]) -> None:
        wanted[: len(views), 0, 0] += 1
        expect(True)(np.array_equal(frame, wanted))
        expect([(view.shape, view.item(0)) for view in views])([(got.shape, got.item(0)) for got in results])

    wanted = np.zeros(FRAME_SHAPE, np.uint8)
    with warm(subject, jobs.stamp, wanted[:1].copy()) as pool:
        frame = pool.shared_zeros(FRAME_SHAPE)
        views = [frame[line:] for line in range(effort.size(400, least=40))]
        check(batch())
        return rate(len(views), median_time(batch, check, effort.seconds / 2))


# Speed-up over a plain loop


def steps_for(microseconds: float) -> int:
    """The argument that makes `jobs.count` take this long."""
    seconds = median_time(partial(jobs.count, 2000), expect(2000), 0.005)
    return max(round(2000 * microseconds * 1e-6 / seconds), 1)


def speed_up(subject: type[Subject], effort: Effort, items: list[int], chunksize: int) -> Sample:
    """Peers are told the `chunksize` that suits the items. mpqueue has to find its own."""
    job, check = jobs.count, expect(items)
    seconds = max(effort.seconds, 0.3)  # the ratios are near 1, so one short batch would show only noise
    alone = median_time(lambda: list(map(job, items)), check, seconds)
    with warm(subject, job, items[0]) as pool:
        batch = partial(pool.map, job, items, None if subject is Mpqueue else chunksize)
        together = median_time(batch, check, seconds)
    return Sample(alone / together, together / len(items))


def even_jobs(subject: type[Subject], effort: Effort, microseconds: int) -> Sample:
    items = [steps_for(microseconds)] * (effort.size(400_000, least=200_000) // microseconds)
    return speed_up(subject, effort, items, math.ceil(len(items) / (4 * WORKERS)))


def skewed_jobs(subject: type[Subject], effort: Effort) -> Sample:
    """One job in fifty takes fifty times as long, and these come together, like a folder of panoramas."""
    short, long = steps_for(100), effort.size(40, least=20)
    items = [short] * (30 * long) + [50 * short] * long + [short] * (19 * long)
    return speed_up(subject, effort, items, 8)


# A whole script

_SCRIPT = """
{}
with {} as pool:
    print(pool.submit(abs, -7).result())
"""
OPENINGS = {
    Mpqueue: ("from mpqueue import Pool", f"Pool({WORKERS})"),
    StandardExecutor: (
        "from concurrent.futures import ProcessPoolExecutor; from multiprocessing import get_context",
        f"ProcessPoolExecutor({WORKERS}, get_context('fork'))",
    ),
}
"""How a script imports each pool, and how it opens one."""


def run_script(source: str) -> str:
    """What it prints. Bytecode is kept, as after an install, even where Python is told to write none."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.getcwd()}
    return subprocess.check_output([sys.executable, "-c", source], text=True, env=environment)


def whole_script(subject: type[Subject], effort: Effort) -> Sample:
    """Start Python, import the pool, run one job and exit."""
    run, check = partial(run_script, _SCRIPT.format(*OPENINGS[subject])), expect("7\n")
    check(run())
    seconds = median_time(run, check, max(effort.seconds, 0.3))
    return Sample(seconds * 1e3, seconds)


Workload = Callable[[type[Subject], Effort], Sample]
