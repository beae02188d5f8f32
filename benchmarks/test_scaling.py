"""What a job costs as the backlog, the payload, the pool and the load on the machine grow."""

from functools import partial
from itertools import pairwise

import pytest

from benchmarks.scaling_workloads import backlog, backlog_memory, on_busy_cores, payload
from benchmarks.targets import LEVEL, Target
from mpqueue._cli.bench.rows import BenchRow
from mpqueue._cli.bench.subjects import StandardExecutor, StandardPool
from mpqueue._cli.bench.workloads import map_items, round_trip, submit

pytestmark = pytest.mark.timeout(0)  # each trial has a limit of its own

STANDARD = (StandardExecutor, StandardPool)


def cost(name, title, workload, peers=(), target=None, unit="µs"):
    return Target(BenchRow(name, title, unit, workload, peers, higher_is_better=False), target)


def payload_cost(size, peers=(), target=None):
    return cost(
        f"payload-{size}", f"round trip of {size:,} bytes", partial(payload, size=size), peers, target
    )


def busy(name, unit, workload, higher_is_better=True):
    workload = partial(on_busy_cores, workload=workload)
    title = f"{name} with every core taken"
    return Target(
        BenchRow(f"busy-{name}", title, unit, workload, (StandardExecutor,), higher_is_better), LEVEL
    )


BACKLOGS = [cost(f"waiting-{n}", "a job in a backlog", partial(backlog, waiting=n)) for n in (10**3, 10**6)]
TARGETS = [
    *BACKLOGS,
    cost("waiting-memory", "a million waiting jobs", backlog_memory, (StandardExecutor,), 2, "bytes a job"),
    *(payload_cost(10**power, STANDARD, 1) for power in range(2, 10)),
    *(
        Target(
            BenchRow(
                f"workers-{n}", f"submit with {n} workers", "jobs/s", partial(submit, workers=n), STANDARD
            ),
            1,
        )
        for n in (2, 16, 64)
    ),
    busy("submit", "jobs/s", submit),
    busy("round-trip", "µs", round_trip, higher_is_better=False),
    busy("map", "items/s", partial(map_items, chunks=100)),
]


def test_row(target, subject, hold_to_target):
    hold_to_target(target, subject)


def test_a_job_costs_about_the_same_with_a_million_waiting(measure):
    few, many = (measure(target.row).values["mpqueue"] for target in BACKLOGS)
    assert many <= 2 * few


def test_there_is_no_cliff_where_a_payload_leaves_its_slot(measure):
    costs = {2**power: measure(payload_cost(2**power).row).values["mpqueue"] for power in range(6, 22)}
    assert max(larger / smaller for smaller, larger in pairwise(costs.values())) <= 3, costs
