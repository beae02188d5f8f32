"""What a job is: its options, its payload, where it is, and how it ended."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._channel.arena import Block
from .._channel.layout import JOB
from .._codec.values import Codec, Detached
from .._policy import checks
from .._policy.admission import Cap
from .._policy.retry import Retry
from .._policy.weights import DEFAULT_QUEUE
from .._state.scope import Scope
from .._tuples import NamedTuple
from .._worker.context import generated_id
from .settings import Settings
from .stored_error import StoredError
from .wakeup import A_CENTURY

TICK = 0.05
"""How often the scheduler looks at running jobs, unless a time limit is shorter or a listener wants to know."""

# Statuses. A PACKED job has succeeded, and the first thread that asks for its result unpickles it.
PENDING, SUCCEEDED, PACKED, FAILED, CANCELLED = range(5)

# Where a pending job is, unless it has a position in a ring.
IN_BACKLOG = -1  # or waiting for admission
HELD = -2  # by the scheduler or by a map, as while it waits for a retry
ENDED = -3  # an attempt is over, and what follows has yet to be decided


class JobOptions:
    """What `Pool.options` sets. `parent` is the view that it was derived from."""

    def __init__(
        self, settings: Settings, given: Mapping[str, Any], parent: JobOptions | None = None
    ) -> None:
        self.parent = parent
        self.given: Mapping[str, Any] = {**parent.given, **given} if parent else given
        own, given = given, self.given
        self.id = given.get("id")
        if self.id is not None and not callable(self.id):
            checks.job_id(self.id)
        queues = list(settings.queues)
        default = DEFAULT_QUEUE if DEFAULT_QUEUE in queues else queues[0]
        self.queue = checks.choice("queue", given.get("queue", default), queues)
        self.lane = queues.index(self.queue)
        """The queue's number."""
        limit = checks.seconds("time_limit", given.get("time_limit", math.inf), zero=False)
        self.time_limit = limit if limit < A_CENTURY else None
        self.tick = min(limit, TICK / 5 if settings.listeners else TICK)
        self.retry = Retry.checked(*(given.get(name, default) for name, default in Retry()._asdict().items()))
        if math.isinf(self.retry.backoff):
            raise ValueError(f"backoff must be finite, got {given['backoff']!r}")
        self.log_level = logging.INFO if self.retry.retries else logging.DEBUG
        """The highest at which an event of its jobs is logged."""
        self.block = bool(given.get("block", True))
        self.seed = checks.count("seed", given["seed"], least=0) if "seed" in given else None
        self.submits: Iterator[int] = parent.submits if parent and "seed" not in own else itertools.count()
        """Numbers the jobs of the view that was given the seed, and of those derived from it."""
        memory = given.get("memory")
        self.memory = memory if memory is None or callable(memory) else checks.size("memory", memory)
        self.caps: tuple[Cap, ...] = parent.caps if parent else ()
        if "max_running" in own:
            self.caps += (Cap(checks.count("max_running", own["max_running"])),)
        self.width = min([settings.workers] + [cap.most for cap in self.caps])
        """How many of its jobs can run at once."""
        self.limited = memory is not None or bool(self.caps)
        """Whether its jobs wait for admission."""
        self.identifies = self.id is not None or self.seed is not None
        """Whether its jobs have an `Identity`."""
        self.per_item = next((name for name in ("id", "memory") if callable(given.get(name))), None)
        """The name of an option that is a function of the item, and so serves only maps."""

    def derives_from(self, other: JobOptions) -> bool:
        return self is other or (self.parent is not None and self.parent.derives_from(other))


Subject = tuple[Any, tuple[Any, ...], Mapping[str, Any]]
"""What events show of one call: its ID, its arguments and its keywords."""


class Attempt(NamedTuple):
    """One run of a job, as events tell of it."""

    name: str
    queue: str
    subjects: Sequence[Subject]
    number: int
    worker: int | None = None
    times: Sequence[int] = ()
    """By `time.monotonic_ns`: when the first call started, and when each ended, as far as that is known."""
    start_told: bool = False

    def ran(self, worker: int, times: Sequence[int]) -> Attempt:
        """Like `_replace`, in a fifth of the time."""
        name, queue, subjects, number, _, _, start_told = self
        return tuple.__new__(Attempt, (name, queue, subjects, number, worker, times, start_told))


class Job:
    """One call. A subclass may stand for several, which then have one outcome together."""

    __slots__ = (
        "attempt", "attended", "callbacks", "future", "id", "name", "number", "options", "packet", "pins",
        "position", "record", "refusal", "scope", "sinks", "status", "ticket", "value", "weight",
    )  # fmt: skip

    def __init__(
        self,
        ticket: int,
        options: JobOptions,
        name: str,
        scope: Scope | None,
        record: bytes,
        pins: list[Any] | None,
    ) -> None:
        self.ticket, self.options, self.name = ticket, options, name
        self.scope, self.pins = scope, pins
        self.record = record
        """What goes into the slot."""
        self.status, self.position = PENDING, HELD
        self.weight = self.number = 1
        """How many calls it stands for, and which attempt this is."""
        self.id: Any = None
        self.packet: Any = None
        self.value: Any = None
        """The result, or a `StoredError`."""
        self.attempt: Attempt | None = None
        """Set if anyone listens to its events."""
        self.refusal: BaseException | None = None
        """The error with which it is to end, whatever its worker reports: it was killed, or cannot be sent."""
        self.future: Any = None
        """Kept only if it holds an ID, for `DuplicateJob`."""
        self.attended = False
        """Whether anyone is to be told of its end. Only the pool's own threads end such a job."""
        self.sinks: tuple[Callable[[Any], object], ...] = ()
        """mpqueue's own callbacks, which get the job and run under the channel's mutex."""
        self.callbacks: tuple[Callable[[], object], ...] = ()

    @property
    def shown_id(self) -> Any:
        """What logs and messages may show of its ID."""
        return self.id_at(0)

    def id_at(self, item: int) -> Any:
        """The ID of the call that a worker is at, as its row counts them."""
        return generated_id(self.ticket) if self.id is None else self.id

    @property
    def label(self) -> str:
        """The job, for messages and logs."""
        return f"job {f'{self.name!r} ' if self.name else ''}(id {self.shown_id!r})"

    @property
    def ids(self) -> Sequence[Any]:
        """Those that it holds against duplicates."""
        return () if self.future is None else (self.id,)

    @property
    def memory(self) -> int:
        """The bytes that it says it needs."""
        return self.options.memory or 0

    def encode(self, codec: Codec) -> None:
        """Bring `record` up to date for the next attempt."""
        ticket, size, mode, _, scope = JOB.unpack_from(self.record)
        self.record = JOB.pack(ticket, size, mode, self.number, scope) + self.record[JOB.size :]

    def outcome_of(self, codec: Codec, failed: bool, packet: bytes) -> Detached | StoredError:
        """Copies what a worker has reported out of the arena, before the worker reuses the block."""
        try:
            copy = codec.detach(packet)
        except (MemoryError, OSError) as error:
            return StoredError.unloadable(self.name, error)
        return StoredError.packed(codec, copy, self.kept_for_result()) if failed else copy

    def load(self, codec: Codec, packet: Any) -> tuple[Any, Mapping[int, StoredError]]:
        """The result, and the errors of those calls whose part of it cannot be unpickled."""
        return codec.unpack(packet), {}

    def kept_for_result(self) -> object:
        """What an outcome may name, and must stay alive until that is unpickled: classes and shared arrays."""
        return self.scope, [pin for pin in self.pins or () if type(pin) is not Block]

    def drop_payload(self) -> None:
        self.record = b""
        self.packet = self.packet if self.status == PACKED else None
        self.pins = [self.kept_for_result()] if self.status == PACKED else None
        self.scope = None
