"""The measurements. Each takes one sample of one subject, in a process of its own (see `trial`)."""

from __future__ import annotations

import math
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

from mpqueue._cli.bench import jobs
from mpqueue._cli.bench.subjects import WORKERS, Job, Mpqueue, StandardExecutor, Subject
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


# Empty jobs


def submit(subject: type[Subject], effort: Effort, job: Job = jobs.echo, workers: int = WORKERS) -> Sample:
    items = range(effort.size(10_000))
    check = expect([job(item) for item in items])
    with warm(subject, job, workers=workers) as pool:
        return rate(len(items), median_time(lambda: pool.submit_all(job, items), check, effort.seconds))


def submit_from_script(subject: type[Subject], effort: Effort, function: str) -> Sample:
    return submit(subject, effort, getattr(sys.modules["__main__"], function))


def submit_closure(subject: type[Subject], effort: Effort) -> Sample:
    """Peers get a `partial`: most cannot pickle a closure, and it is faster for those that can."""
    return submit(subject, effort, jobs.adder(1) if subject is Mpqueue else partial(jobs.add, 1))


def submit_with_policies(subject: type[Subject], effort: Effort) -> Sample:
    if subject is not Mpqueue:
        return submit(subject, effort)
    items = range(effort.size(10_000))
    queues = {"high": 4, "default": 2, "low": 1}
    heard: Counter[str] = Counter()

    def listen(event: Any) -> None:
        heard[event.kind] += 1

    def batch() -> list[int]:
        return [future.result() for future in [submits[item % 3](jobs.echo, item) for item in items]]

    with Mpqueue(queues=queues, middleware=[jobs.pass_through], on_event=listen) as opened:
        submits = [opened.pool.options(queue=queue, retries=3).submit for queue in queues]
        expect(list(items))(batch())
        seconds = median_time(batch, expect(list(items)), effort.seconds)
    expect(opened.pool.stats().submitted)(heard["succeeded"])
    return rate(len(items), seconds)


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


# Jobs that reach much of the program


def _with_large_globals() -> Job:
    """A job that reads an array of 100 MB and a dict of a million entries, which never change."""
    import numpy as np

    script = vars(sys.modules["__main__"])
    script.update(WEIGHTS=np.arange(12_500_000), TABLE={key: key for key in range(1_000_000)})
    return script["look_up"]  # type: ignore[no-any-return]


def burst_with_large_globals(subject: type[Subject], effort: Effort) -> Sample:
    return submit(subject, effort._replace(scale=1), _with_large_globals())


def round_trip_with_large_globals(subject: type[Subject], effort: Effort) -> Sample:
    """Long enough for a server's steady state: mpqueue spends up to its first second on checks."""
    return round_trip(subject, effort._replace(seconds=max(effort.seconds, 1.5)), _with_large_globals())


def submit_from_package(subject: type[Subject], effort: Effort) -> Sample:
    """The job can reach 200 functions in ten modules of the user's own, each of which has settings."""
    os.mkdir("project")  # a trial works in a temporary folder
    for module in range(10):
        lines = [f"from . import part{module + 1}" if module < 9 else "", "LIMITS = {'least': 0}"]
        for step in range(20):
            onward = f"step{step + 1}" if step < 19 else f"part{module + 1}.step0" if module < 9 else "abs"
            lines.append(f"def step{step}(n): return n if n >= LIMITS['least'] else {onward}(n)")
        Path(f"project/part{module}.py").write_text("\n".join(lines))
    Path("project/__init__.py").write_text("from . import part0\ndef job(n): return part0.step0(n)")
    sys.path.insert(0, os.getcwd())
    return submit(subject, effort, import_module("project").job)


# Large values


def frames(subject: type[Subject], effort: Effort) -> Sample:
    """4K frames go to a job, which writes to them, and come back."""
    import numpy as np

    picture = np.resize(np.arange(251, dtype=np.uint8), FRAME_SHAPE)
    sent = [picture + index for index in range(effort.size(8, least=WORKERS))]
    wanted = [jobs.stamp(frame.copy()) for frame in sent]

    def batch() -> list[Any]:
        # New views, or joblib would take them for arrays that it has sent already.
        return pool.map(jobs.stamp, [frame[:] for frame in sent], None if subject is Mpqueue else 1)

    def check(results: list[Any]) -> None:
        expect([True] * len(sent))(list(map(np.array_equal, results, wanted)))

    with warm(subject, jobs.stamp, picture[:1]) as pool:
        check(batch())
        return rate(len(sent), median_time(batch, check, effort.seconds))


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


def shared_against_copies(subject: type[Subject], effort: Effort) -> Sample:
    return (shared_frames if subject is Mpqueue else frames)(subject, effort)


# Speed-up over a plain loop


def steps_for(microseconds: float) -> int:
    """The argument that makes `jobs.count` take this long."""
    seconds = median_time(partial(jobs.count, 2000), expect(2000), 0.005)
    return max(round(2000 * microseconds * 1e-6 / seconds), 1)


def speed_up(
    subject: type[Subject], effort: Effort, job: Job, items: Sequence[Any], chunksize: int
) -> Sample:
    """Peers are told the `chunksize` that suits the items. mpqueue has to find its own."""
    wanted = {item: job(item) for item in set(items)}
    check = expect([wanted[item] for item in items])
    alone = median_time(lambda: list(map(job, items)), check, effort.seconds)
    with warm(subject, job, items[0]) as pool:
        batch = partial(pool.map, job, items, None if subject is Mpqueue else chunksize)
        together = median_time(batch, check, effort.seconds)
    return Sample(alone / together, together / len(items))


def even_jobs(subject: type[Subject], effort: Effort, microseconds: int) -> Sample:
    items = [steps_for(microseconds)] * (effort.size(400_000, least=50_000) // microseconds)
    return speed_up(subject, effort, jobs.count, items, math.ceil(len(items) / (4 * WORKERS)))


def skewed_jobs(subject: type[Subject], effort: Effort) -> Sample:
    """One job in fifty takes fifty times as long, and these come together, like a folder of panoramas."""
    short, long = steps_for(100), effort.size(40, least=12)
    items = [short] * (30 * long) + [50 * short] * long + [short] * (19 * long)
    return speed_up(subject, effort, jobs.count, items, 8)


def photos(subject: type[Subject], effort: Effort) -> Sample:
    folder = files("skimage") / "data"
    paths = sorted(str(path) for path in folder.iterdir() if path.name.endswith((".jpg", ".png")))
    return speed_up(subject, effort, jobs.thumbnail, (paths * 4)[: effort.size(4 * len(paths), least=12)], 1)


def shortest_job(subject: type[Subject], effort: Effort, gain: float = 1.5) -> Sample:
    """Halve or double the job until the speed-up through `submit` crosses `gain`, then interpolate."""

    def gain_at(microseconds: float) -> float:
        steps = steps_for(microseconds)
        items = [steps] * max(round(effort.size(60_000, least=12_000) / microseconds), 4 * WORKERS)
        check, seconds = expect(items), effort.seconds / 6
        alone = median_time(lambda: list(map(jobs.count, items)), check, seconds)
        return alone / median_time(lambda: pool.submit_all(jobs.count, items), check, seconds)

    with warm(subject) as pool:
        length = 256.0
        here = gain_at(length)
        factor = 0.5 if here >= gain else 2.0
        while ((there := gain_at(length * factor)) >= gain) == (here >= gain):
            length, here = length * factor, there
            if not 0.25 < length < 10_000:
                return Sample(math.nan, math.nan)  # the machine has no second core to spare
    length *= factor ** ((gain - here) / (there - here))
    return Sample(length, length * 1e-6)


# Starting, in an interpreter that has loaded nothing else

_START = """
import time
start = time.perf_counter()
{}
imported = time.perf_counter()
with {} as pool:
    result = pool.submit(abs, -7).result()
    print(result, imported - start, time.perf_counter() - imported)
"""
_STARTS = {
    Mpqueue: _START.format("from mpqueue import Pool", f"Pool({WORKERS})"),
    StandardExecutor: _START.format(
        "from concurrent.futures import ProcessPoolExecutor; from multiprocessing import get_context",
        f"ProcessPoolExecutor({WORKERS}, get_context('fork'))",
    ),
}


def cold_start(subject: type[Subject], effort: Effort, stage: str) -> Sample:
    # Both get compiled bytecode, as after an install, even where Python is told to write none.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.getcwd()}

    def start() -> float:
        program = [sys.executable, "-c", _STARTS[subject]]
        output = subprocess.check_output(program, text=True, env=environment)
        result, importing, first_result = output.split()
        expect("7")(result)
        return float(importing if stage == "import" else first_result)

    start()
    seconds = statistics.median(start() for _ in range(effort.size(9, least=3)))
    return Sample(seconds * 1e3, seconds)


# Memory


def memory_growth(subject: type[Subject], effort: Effort) -> Sample:
    """The peak memory of the caller and its children while streaming, for ten times the input over one."""
    import psutil

    def peak(total: int) -> int:
        items = (item for item in range(total))
        most, index = 0, -1
        for index, result in enumerate(pool.stream(jobs.echo, items, None if subject is Mpqueue else 1000)):
            if result != index:
                raise WrongResult(f"expected {index}, got {result!r}")
            if index % 10_000 == 0:
                most = max(most, sum(process.memory_info().rss for process in family))
        expect(total)(index + 1)
        return most

    total = effort.size(500_000, least=100_000)
    with warm(subject) as pool:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        small = peak(total)
        start = time.perf_counter()
        return Sample(peak(10 * total) / small, (time.perf_counter() - start) / (10 * total))


Workload = Callable[[type[Subject], Effort], Sample]
