"""What a store does for `JobQueue`, runners and the shell. `conformance` checks every promise made here.

             ┌─ given back, or its runner died ─┐
             ▼                                  │
push ─────▶ todo ─────────── claim ─────────▶ running ──▶ done ─ `keep` is over ─▶ removed
            │ ▲ ▲                               │ │
            ▼ │ └── its time has come ── retry ◀┘ └─────▶ fail
            hold
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar, get_args, runtime_checkable

if TYPE_CHECKING:
    from .._resume.rule import Receipt

T = TypeVar("T")

State = Literal["todo", "running", "done", "retry", "fail", "hold"]
STATES: tuple[State, ...] = get_args(State)
WAITING: tuple[State, ...] = ("todo", "retry")

FORMAT = 2
"""The version of the layout in docs/store-format.md."""
MAX_DEATHS = 3
"""A job fails when this many runners have died while they held it."""
DIED = f"its runner died {MAX_DEATHS} times while it held this job"
SHELL = "$"
"""The name of every job that is pushed from the shell."""
MAP_QUEUE = "$map"
"""The queue of the jobs of `mpqueue map`, which are meant for its command and no other."""
LOCK = b"lock"
"""While this key has a value, nothing is claimed."""
PAGE_BYTES = 8 << 20
"""`scan` and `claim` end their list early once its payloads and results have passed this size."""


class NewJob(NamedTuple):
    id: str
    name: str
    queue: str
    payload: str
    """JSON: `[args, kwargs]`."""
    delay: float = 0.0
    transient: bool = False
    """Whether the job is removed by itself some time after it is done."""
    basis: str | None = None
    """For an item of `task.map`, digests of the code and data that it is meant for."""


class Record(NamedTuple):
    """A job as it is stored. Times are seconds since the epoch, on the store's clock."""

    seq: int
    """Rises in the order of pushes."""
    id: str
    name: str
    queue: str
    payload: str
    state: State
    attempts: int
    """Claims, less those that were given back."""
    failures: int
    """Attempts that ended in an error. Like `deaths`, it starts again when `move` requeues the job."""
    deaths: int
    runner: str | None
    """Who holds the job, while it is `running`."""
    error: str | None
    """Why the last attempt failed, or why the job is on hold."""
    result: str | None
    """JSON: what the last attempt left."""
    pushed: float
    started: float | None
    ended: float | None
    basis: str | None = None
    receipt: str | None = None
    """That of the last attempt."""


class Outcome(NamedTuple):
    """How a claim ends. `todo` gives the job back as if it had not been claimed."""

    id: str
    state: Literal["done", "retry", "fail", "todo"]
    result: str | None = None
    error: str | None = None
    wait: float | None = None
    """Seconds until a `retry` job is `todo`, or until a transient `done` job is removed."""
    receipt: str | None = None
    """JSON: what the result was made from, which tells a later map whether it is up to date."""


class Lease(NamedTuple):
    runner: str
    about: str
    """What the runner last said of itself."""
    ends: float
    lapsed: bool


class Survey(NamedTuple):
    counts: dict[tuple[State, str, str], int]
    """Jobs by state, queue and name, with no zeros."""
    due_in: float | None
    """Seconds until `tick` has something to do; 0 or less if it has now."""
    lock: bytes | None

    def by_state(self) -> dict[State, int]:
        totals = dict.fromkeys(STATES, 0)
        for (state, _, _), n in self.counts.items():
            totals[state] += n
        return totals

    def runnable(self, names: Collection[str], queues: Collection[str] | None) -> tuple[int, int]:
        """Of the jobs for a runner of these names and queues, how many are waiting, and how many are running."""
        waiting = running = 0
        for (state, queue, name), n in self.counts.items():
            if name in names and is_served(queue, queues):
                waiting += n * (state in WAITING)
                running += n * (state == "running")
        return waiting, running

    def waiting_by_queue(self) -> dict[str, int]:
        waiting: dict[str, int] = {}
        for (state, queue, _), n in sorted(self.counts.items()):
            waiting[queue] = waiting.get(queue, 0) + (n if state in WAITING else 0)
        return waiting


@runtime_checkable
class Store(Protocol):
    """Each call is atomic, may come from any thread, and raises `StoreError` when the store is out of reach.

    A store reaches workers by fork or by pickle, and connects again there. `str(store)` is shown to users.
    """

    def push(self, jobs: Sequence[NewJob]) -> int:
        """Durably add the jobs whose IDs are free, and count them.

        A full store raises `StoreError` here, but still serves runners. With no jobs, the call changes nothing,
        and raises if the store knows that it could not take or keep any.
        """

    def get(self, ids: Sequence[str]) -> dict[str, Record]:
        """Those of the jobs that exist."""

    def scan(self, state: State | None, after: int, limit: int) -> list[Record]:
        """The next jobs whose `seq` is above `after`, in order; empty only at the end."""

    def survey(self) -> Survey:
        """The state of the whole store, at a cost that does not grow with the number of jobs."""

    def move(
        self,
        ids: Sequence[str],
        sources: Collection[State],
        target: Literal["todo", "hold"] | None,
        cause: str | None = None,
    ) -> int:
        """Requeue, park or (`None`) remove those of the jobs that are in a source state, and count them."""

    def tick(self) -> None:
        """End some of the waits that are over: delays, pauses before a retry, and `keep` for done jobs."""

    def claim(self, runner: str, queue: str, names: Sequence[str], limit: int, deaths: int) -> list[Record]:
        """Make the oldest `todo` jobs of the queue with one of the names `running`, and return them so.

        Jobs that are delayed or have more than `deaths` deaths are passed over. A job with any death comes
        alone: the list ends before it, or is just that job. A runner that has no lease gets nothing.
        """

    def finish(self, runner: str, outcomes: Sequence[Outcome]) -> set[str]:
        """Record the outcomes of jobs that the runner still holds. Return the IDs of the others."""

    def renew(self, runner: str, about: str, seconds: float) -> set[str]:
        """Take or extend the runner's lease, which covers all its jobs. Return their IDs."""

    def leases(self) -> list[Lease]:
        """The lease of every runner that has not been dismissed."""

    def dismiss(self, runner: str) -> set[str]:
        """End the lease. Its jobs gain a death and are `todo`, or `fail` at the limit; return the latter."""

    def value(self, key: bytes) -> bytes | None:
        """The key's value, or `None` if it has none."""

    def swap(self, key: bytes, old: bytes | None, new: bytes | None) -> bool:
        """Durably replace the key's value if it is `old`. `None` stands for no value."""

    def wait(self, seen: object, timeout: float) -> object:
        """Return a token that differs from `seen` once there may be more to claim, or `seen` on a timeout.

        `None` is never a token.
        """

    def close(self) -> None:
        """Let go of connections. A later call connects again."""


def is_served(queue: str, queues: Collection[str] | None) -> bool:
    """Whether a runner of these queues takes jobs from this one. `None` stands for all but that of `map`."""
    return queue != MAP_QUEUE if queues is None else queue in queues


def record_of(store: Store, job_id: str) -> Record | None:
    return store.get([job_id]).get(job_id)


def in_steps(values: Iterable[T], size: int) -> Iterator[list[T]]:
    left = iter(values)
    while step := list(islice(left, size)):
        yield step


def pages(store: Store, state: State | None = None) -> Iterator[list[Record]]:
    """Every job, oldest first, in lists that are read one at a time."""
    after = 0
    while page := store.scan(state, after, 1000):
        yield page
        after = page[-1].seq


def receipts(store: Store, name: str) -> Iterator[tuple[bytes, Receipt]]:
    """Those of the results of this name, with their IDs."""
    from .._resume.rule import Receipt  # importing it up front would slow one `mpqueue push`

    for page in pages(store, "done"):
        yield from ((job.id.encode(), Receipt.from_json(job.receipt)) for job in page if job.name == name)


def push_all(store: Store, jobs: Iterable[NewJob]) -> int:
    """Push any number of jobs, in steps short enough for runners to get their turn. Count the new ones."""
    added = size = 0
    step: list[NewJob] = []
    for job in jobs:
        step.append(job)
        size += len(job.payload)
        if len(step) == 5000 or size > PAGE_BYTES:
            added += store.push(step)
            step, size = [], 0
    return added + (store.push(step) if step else 0)


def store_error(message: str) -> Exception:
    from ..errors import StoreError  # importing it up front would add a third to one `mpqueue push`

    return StoreError(message)


def newer_format(store: str, found: object) -> Exception:
    return store_error(f"{store} has format {found}, and this mpqueue reads format {FORMAT}: upgrade mpqueue")
