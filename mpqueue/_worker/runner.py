"""Runs one claimed job, and packs its outcome."""

from __future__ import annotations

import marshal
import os
import pickle
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from .._channel.layout import (
    ARGS,
    BATCH,
    CHUNK,
    ERROR,
    INLINE,
    OUTCOMES,
    REPORT_HEAD,
    TRAY,
    VALUE,
)
from .._channel.ring import Claim, WorkerEnd
from .._channel.scoreboard import BATCH as BATCH_OF
from .._channel.scoreboard import ITEMS, NOT_YET, QUEUE, STARTED
from .._codec.exceptions import pack_error, untravelled
from .._codec.functions import Recipe
from .._codec.naming import name_of
from .._codec.values import ATOMS, MARSHAL_VERSION, NUMBERS, Codec, Detached, Packed, size_of
from .._policy.middleware import Middleware, call_through
from .._state.worker import Entered, WorkerState
from ..errors import Interrupted
from ..validators import JobInfo
from .context import CurrentJob, generated_id, state
from .plan import Plan, fresh_notice

ENTRY = 4096
"""The largest packet inside a batch or on a tray."""
OVERRUN = 30_000_000
"""Nanoseconds after which a batch hands its unstarted items back."""

_IMPORT_ALLOWANCE = 60_000_000_000  # imports in a new worker are not the job's time, but they must end too
_TRAY_FULL = TRAY - ENTRY - 64


class Runner:
    def __init__(
        self, plan: Plan, ring: WorkerEnd, codec: WorkerState, middleware: Sequence[Middleware]
    ) -> None:
        self.done = 0
        self.allowance = plan.max_tasks or 1 << 62
        self.pins: list[Packed] = []
        """Blocks that the next report will refer to."""
        self._plan, self._ring, self._codec, self._middleware = plan, ring, codec, middleware
        self._note = plan.why_fresh and fresh_notice(plan.name, plan.why_fresh)
        self._row = ring.row.words
        self._lent: deque[tuple[int, list[Packed]]] = deque()
        self._home = self._cwd = _getcwd()  # the initializer may have moved, and that stands
        self._key = b""
        self._scope = Entered(None, "", None)
        self._claim: Claim | None = None
        self._labels: tuple[Claim, Any, str] | None = None
        self._described: tuple[Claim, int, CurrentJob] | None = None

    def run(self, claim: Claim) -> tuple[int, bytes]:
        """The kind and payload of the job's report."""
        ticket, mode, _, key, payload = self._claim = claim
        self.done += 1
        try:
            if key != self._key:
                self._enter(key)
            if self._cwd is not None and _getcwd() != self._cwd:
                os.chdir(self._cwd)
            if mode == ARGS and not self._middleware:
                value = self._scope.function(*marshal.loads(payload))
            elif mode == BATCH:
                return OUTCOMES, self._run_batch(ticket, payload)
            elif mode == CHUNK:
                return VALUE, self._run_chunk(payload)
            else:
                value = self._call(claim, mode)
            if state.leaving:
                raise Interrupted
            if type(value) in NUMBERS and len(packet := marshal.dumps(value, MARSHAL_VERSION)) <= INLINE:
                return VALUE, packet
            return VALUE, self._pack(value, INLINE)
        except BaseException as error:
            return ERROR, self._pack_error(error, INLINE)

    def lend(self) -> None:
        """Keep the last report's blocks until the caller has read it."""
        if sum(packed.size for packed in self.pins) > 1 << 20:
            self._ring.ring_bell()  # the sooner they are read, the fewer there are
        self._lent.append((self._ring.reported, self.pins))
        self.pins = []

    def describe(self) -> CurrentJob | None:
        claim, row = self._claim, self._ring.row
        if claim is None or claim[0] != row.ticket:
            return None
        if self._described is None or self._described[0] is not claim or self._described[1] != row.items:
            ticket, mode, attempt, *_ = claim
            _, job_id, name = self._labels if self._labels and self._labels[0] is claim else (claim, None, "")
            if job_id is None:
                job_id = generated_id(ticket) + (f".{row.items}" if mode == BATCH else "")
            job = CurrentJob(
                job_id, name or self._scope.name, self._plan.queues[row.queue], attempt, row.index
            )
            self._described = claim, row.items, job
        return self._described[2]

    def _enter(self, key: bytes) -> None:
        self._key = b""
        self._row[STARTED] += _IMPORT_ALLOWANCE
        state.loading = True
        try:
            self._scope = self._codec.enter(key)
        finally:
            state.loading = False
            self._row[STARTED] = monotonic_ns()
        self._key = key
        self._cwd = self._home if self._scope.cwd == self._plan.cwd else self._scope.cwd

    def _call(self, claim: Claim, mode: int) -> Any:
        state.loading = True
        try:
            fn, args, kwargs, job_id, nbytes = load_call(self._codec, self._scope, mode, claim[4])
        finally:
            state.loading = False
        name = self._scope.name or name_of(fn)
        self._labels = claim, job_id, name
        if not self._middleware:
            return fn(*args, **kwargs)
        if job_id is None:
            job_id = generated_id(claim[0])
        info = JobInfo(job_id, name, self._plan.queues[self._row[QUEUE]], claim[2], args, kwargs, nbytes)
        return call_through(self._middleware, info, fn)

    def _run_batch(self, ticket: int, payload: bytes) -> bytes:
        """Each outcome is on the tray before the next item starts, so a crash costs one item.

        An entry, like an outcome, is an atom or `(packet,)`. An error is `(packet, None)`.
        """
        entries = self._codec.unpack(payload)[: self.allowance - self.done + 1]
        fn, row, tray, dumps = self._scope.function, self._row, self._ring.row.tray, marshal.dumps
        at = count = 0
        plain = True
        row[STARTED] = now = began = monotonic_ns()
        row[BATCH_OF] = ticket
        deadline = began + OVERRUN
        for entry in entries:
            try:
                value = fn(*self._unpack(entry[0])) if type(entry) is tuple else fn(entry)
                if state.leaving:
                    raise Interrupted
                small = type(value) in NUMBERS or (type(value) in ATOMS and len(value) < ENTRY)
                if not small or len(outcome := dumps(value, MARSHAL_VERSION)) > ENTRY:
                    outcome, plain = dumps((self._pack(value, ENTRY),), MARSHAL_VERSION), False
            except BaseException as error:
                outcome, plain = dumps((self._pack_error(error, ENTRY), None), MARSHAL_VERSION), False
            end = at + len(outcome)
            tray[at:end] = outcome
            at = end
            # In this order, an item that the caller has seen overrun is the last: see `Batch.relieve`.
            row[STARTED] = NOT_YET
            row[ITEMS] = count = count + 1
            row[STARTED] = now = monotonic_ns()
            if now > deadline or at > _TRAY_FULL:
                break
        self.done += count - 1
        return self._pack((count, now - began, plain, at > _TRAY_FULL, tray[:at].tobytes()), INLINE)

    def _run_chunk(self, payload: bytes) -> bytes:
        """A packet of the results, with `None` where there is an error, and of the errors by index."""
        items, star, timed = self._unpack(payload)
        fn, row = self._scope.function, self._row
        results: list[Any] = []
        errors: dict[int, bytes] = {}
        for item in items:
            try:
                results.append(fn(*item) if star else fn(item))
            except BaseException as error:
                errors[len(results)] = self._pack_error(error, 1 << 62)
                results.append(None)
            if timed:
                row[STARTED] = monotonic_ns()
            if state.leaving:
                raise Interrupted
        return self._pack((results, errors), INLINE)

    def _unpack(self, packet: Any) -> Any:
        state.loading = True
        try:
            return _unpack_arguments(self._codec, packet, self._scope.name)
        finally:
            state.loading = False

    def _pack(self, value: Any, inline: int) -> bytes:
        while self._lent and self._lent[0][0] <= self._ring.words[REPORT_HEAD]:
            self._lent.popleft()
        name = self._scope.name or (self._labels[2] if self._labels else "")
        return self._pinned(pack_result(self._codec, value, inline, name))

    def _pack_error(self, error: BaseException, inline: int) -> bytes:
        if state.leaving:
            raise error if isinstance(error, SystemExit) else Interrupted
        return self._pinned(pack_error(self._codec, error, inline, self._note))

    def _pinned(self, packed: Packed) -> bytes:
        if packed.pins:
            self.pins.append(packed)
        return packed.packet


def load_call(codec: Codec, scope: Entered, mode: int, payload: bytes) -> tuple[Any, Any, Any, Any, int]:
    """The function, arguments, keywords, ID and size of a job."""
    if mode == ARGS:
        fn, args = scope.function, marshal.loads(payload)
        if type(fn) is Recipe:
            fn, args = fn.split(args)
        return fn, args, {}, None, len(payload)
    packet = codec.detach(payload, borrow=True)
    fn, args, kwargs, job_id = _unpack_arguments(codec, packet, scope.name)
    return scope.function if fn is None else fn, args, kwargs, job_id, size_of(packet)


def _unpack_arguments(codec: Codec, packet: Detached, name: str) -> Any:
    try:
        return codec.unpack(packet)
    except Exception as error:
        what = f"an argument of job {name!r}" if name else "the job's function or an argument"
        raise untravelled(pickle.UnpicklingError, what, error) from error


def pack_result(codec: Codec, value: Any, inline: int, name: str) -> Packed:
    try:
        return codec.pack(value, inline)
    except Exception as error:
        what = f"the result (a {type(value).__name__}) of job {name!r}"
        raise untravelled(pickle.PicklingError, what, error) from error


def _getcwd() -> bytes | None:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return None
