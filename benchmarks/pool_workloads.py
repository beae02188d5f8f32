"""Workloads that hold mpqueue's own mechanisms to their cost, and so are not in `mpqueue bench`."""

import math
import os
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from functools import partial
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from uuid import UUID

from mpqueue._cli.bench import jobs
from mpqueue._cli.bench.subjects import WORKERS, Mpqueue, StandardPool
from mpqueue._cli.bench.timing import Sample, WrongResult, expect, median_time, rate
from mpqueue._cli.bench.workloads import (
    OPENINGS,
    frames,
    round_trip,
    run_script,
    shared_frames,
    steps_for,
    submit,
    warm,
)

_SCRIPT = """
SETTINGS = {"scale": 3, "offset": 1, "format": "jpeg", "sizes": [64, 256]}
def echo(value): return value
def scale(value): return value * SETTINGS["scale"]
def look_up(value): return TABLE[value] + WEIGHTS.item(value)
"""


def _script():
    """The globals of `__main__`, with these functions, since a script's are sent differently from a module's."""
    script = vars(sys.modules["__main__"])
    exec(_SCRIPT, script)
    return script


def add(offset, value):
    return value + offset


def adder(offset):
    return lambda value: value + offset


def pass_through(job, call_next):
    return call_next()


# Empty jobs


def submit_from_script(subject, effort, function):
    return submit(subject, effort, _script()[function])


def submit_closure(subject, effort):
    """Peers get a `partial`: most cannot pickle a closure, and it is faster for those that can."""
    return submit(subject, effort, adder(1) if subject is Mpqueue else partial(add, 1))


def submit_with_policies(subject, effort):
    if subject is not Mpqueue:
        return submit(subject, effort)
    items = range(effort.size(10_000))
    queues = {"high": 4, "default": 2, "low": 1}
    heard = Counter()

    def listen(event):
        heard[event.kind] += 1

    def batch():
        return [future.result() for future in [submits[item % 3](jobs.echo, item) for item in items]]

    with Mpqueue(queues=queues, middleware=[pass_through], on_event=listen) as opened:
        submits = [opened.pool.options(queue=queue, retries=3).submit for queue in queues]
        expect(list(items))(batch())
        seconds = median_time(batch, expect(list(items)), effort.seconds)
    expect(opened.pool.stats().submitted)(heard["succeeded"])
    return rate(len(items), seconds)


def map_with_policies(subject, effort):
    items = range(effort.size(400_000))
    with warm(subject) as opened:
        view = opened.pool.options(retries=3, time_limit=60, id=jobs.echo)
        seconds = median_time(lambda: list(view.map(jobs.echo, items)), expect(list(items)), effort.seconds)
    return rate(len(items), seconds)


def sphere(point):
    return sum(value * value for value in point)


def short_maps(subject, effort, drop_in=False):
    """An optimiser's generations: a map of 16 points, again and again. Peers get one chunk for each worker."""
    chance = random.Random(0)
    points = [[chance.random() for _ in range(5)] for _ in range(16)]
    check, chunk = expect([*map(sphere, points)]), None if subject is Mpqueue else len(points) // WORKERS
    with warm(DropIn if drop_in and subject is Mpqueue else subject, sphere, points[0]) as pool:
        return rate(1, median_time(partial(pool.map, sphere, points, chunk), check, effort.seconds))


class DropIn(StandardPool):
    def __init__(self, workers):
        from mpqueue.integrations.multiprocessing import Pool

        self.pool = Pool(workers)


# Jobs that reach much of the program


def _with_large_globals():
    """A job that reads an array of 100 MB and a dict of a million entries, which never change."""
    import numpy as np

    script = _script()
    script.update(WEIGHTS=np.arange(12_500_000), TABLE={key: key for key in range(1_000_000)})
    return script["look_up"]


def burst_with_large_globals(subject, effort):
    return submit(subject, effort._replace(scale=1), _with_large_globals())


def round_trip_with_large_globals(subject, effort):
    """A server's pool, set up as the warning about the cost of following advises."""
    return round_trip(NotFollowing if subject is Mpqueue else subject, effort, _with_large_globals())


class NotFollowing(Mpqueue):
    def __init__(self, workers):
        super().__init__(workers, follow=False)


def submit_from_package(subject, effort):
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


# Libraries' objects


def _map_against_best_chunks(subject, effort, job, items):
    """Peers get the better of the chunks that `multiprocessing.Pool.map` chooses, and far smaller ones."""
    check, chunk = expect([*map(job, items)]), math.ceil(len(items) / (4 * WORKERS))
    sizes = [None] if subject is Mpqueue else [chunk, math.ceil(chunk / 16)]
    with warm(subject, job, items[0]) as pool:
        batches = [partial(pool.map, job, items, size) for size in sizes]
        check(batches[0]())
        seconds = min(median_time(batch, check, effort.seconds / len(batches)) for batch in batches)
    return rate(len(items), seconds)


def revenue(group):
    customer, orders = group
    return customer, float((orders["price"] * orders["count"]).sum())


def map_groups(subject, effort):
    import numpy as np
    import pandas as pd

    chance, rows = np.random.default_rng(0), effort.size(50_000, least=10_000)
    columns = {
        "customer": chance.integers(rows // 50, size=rows),
        "product": chance.choice(["tea", "coffee", "cocoa"], rows),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(chance.integers(365, size=rows), "D"),
        "price": chance.random(rows),
        "count": chance.integers(1, 9, size=rows),
    }
    return _map_against_best_chunks(subject, effort, revenue, list(pd.DataFrame(columns).groupby("customer")))


def ones(individual):
    return (sum(individual),)


def map_individuals(subject, effort):
    """A generation of DEAP's first example."""
    from deap import base, creator

    creator.create("FitnessMax", base.Fitness, weights=(1.0,))
    creator.create("Individual", list, fitness=creator.FitnessMax)
    chance = random.Random(0)
    population = [
        creator.Individual(chance.choices((0, 1), k=100)) for _ in range(effort.size(3000, least=300))
    ]
    return _map_against_best_chunks(subject, effort, ones, population)


@dataclass
class Line:
    product: UUID
    price: Decimal
    status: HTTPStatus


@dataclass
class Order:
    id: UUID
    placed: datetime
    invoice: Path
    lines: list[Line]


def amount_due(order):
    return order.id, sum(line.price for line in order.lines)


def map_nested_records(subject, effort):
    def order(number):
        lines = [Line(UUID(int=number + at), Decimal(number + at) / 100, HTTPStatus.OK) for at in range(3)]
        placed = datetime.fromtimestamp(number, timezone.utc)
        return Order(UUID(int=number), placed, Path(f"invoices/{number}.pdf"), lines)

    return _map_against_best_chunks(
        subject, effort, amount_due, [*map(order, range(effort.size(4000, least=400)))]
    )


# Large values


def shared_against_copies(subject, effort):
    return (shared_frames if subject is Mpqueue else frames)(subject, effort)


# Short jobs


def shortest_job(subject, effort, gain=1.5):
    """Halve or double the job until the speed-up through `submit` crosses `gain`, then interpolate."""

    def gain_at(microseconds):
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


def cold_start(subject, effort, stage):
    def start():
        result, importing, first_result = run_script(_START.format(*OPENINGS[subject])).split()
        expect("7")(result)
        return float(importing if stage == "import" else first_result)

    start()
    seconds = statistics.median(start() for _ in range(effort.size(9, least=3)))
    return Sample(seconds * 1e3, seconds)


# Memory


def memory_growth(subject, effort):
    """The peak memory of the caller and its children while streaming, for ten times the input over one."""
    import psutil

    def peak(total):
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
