"""Runs one claimed job, and packs its outcome. An inline pool uses this in the caller."""

from __future__ import annotations

import marshal
import os
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic_ns
from types import FunctionType
from typing import Any

from .._channel import primitives
from .._channel.layout import (
    ARGS,
    BATCH,
    CHUNK,
    ENTRY,
    ERROR,
    INLINE,
    OUTCOMES,
    OVERRUN,
    TRAY,
    VALUE,
)
from .._channel.primitives import Directory
from .._channel.ring import Claim
from .._channel.scoreboard import BATCH as BATCH_OF
from .._channel.scoreboard import ITEMS, NOT_YET, STARTED, Row
from .._codec import forms
from .._codec.exceptions import pack_error, untravelled
from .._codec.forms import ATOM, Packer, Preamble, Unpacker
from .._codec.functions import Recipe
from .._codec.naming import name_of
from .._codec.series import MOST_CARGO
from .._codec.values import MARSHAL_VERSION, NUMBERS, Codec, Detached, Packed, size_of
from .._policy.middleware import Middleware, call_through
from .._resume.errands import Errand, open_parcel, run_errand
from .._resume.stamps import working_folder
from .._state.randomness.seeding import Seeder, job_seed
from .._state.worker import Entered
from .._tuples import NamedTuple
from ..errors import Interrupted
from ..validators import JobInfo
from .context import CurrentJob, generated_id, state

_IMPORT_ALLOWANCE = 60_000_000_000  # imports in a new worker are not the job's time, but they must end too
_TRAY_FULL = TRAY - 5 * ENTRY  # The longest outcome is a string with four bytes to each character.
_MOST_RESULT_BYTES = 2 * MOST_CARGO  # in a batch, which was cut for results that are smaller
_dumps, _loads = marshal.dumps, marshal.loads


class Identity(NamedTuple):
    """What a job is called, where that differs from what the pool would call it. It travels as a plain tuple."""

    id: Any = None
    name: str | None = None
    queue: str | None = None
    attempt: int | None = None
    shown_id: Any = None
    """What logs and errors show in place of an ID that they must not."""
    seed: tuple[int, int] | None = None
    """Its view's seed, and its number among that view's jobs."""


class BatchPayload(NamedTuple):
    """The payload of a batch or a chunk. It travels as a plain tuple."""

    forms: bytes
    entries: Any
    """For a batch, those of `_codec/forms.py`. For a chunk, its packet and a range of its items."""
    preamble: Preamble
    cargo: bytes | None
    room: bytes | None
    """A block for the cargo of the results."""
    star: bool
    """Whether an item is a tuple of arguments."""
    map: int
    start: int
    """The index of the first item in its map."""
    ids: Sequence[Any]
    sizes: Sequence[int]
    """For middleware: the bytes of each item's arguments."""
    timed: bool
    """Whether the caller wants to know when the first item started, and when each ended."""
    stops_at_error: bool
    seed: int | None
    errands: Sequence[Errand]
    """For a checkpoint or outputs: what to do around each item."""


class Runner:
    def __init__(
        self,
        row: Row,
        codec: Codec,
        enter: Callable[[bytes], Entered],
        middleware: Sequence[Middleware],
        queues: Sequence[str],
        cwd: bytes | None = None,
        note: str | None = None,
        reclaim: Callable[[], object] = tuple,
    ) -> None:
        """`cwd` is the caller's at the start, `note` goes on errors, and `reclaim` frees room for a result."""
        self.done = 0
        self.allowance = 1 << 62
        """How many jobs and items it may run in all."""
        self.fatal: tuple[type[BaseException], ...] = ()
        """Exceptions that are not a job's outcome, but end the process."""
        self.results: list[Packed] = []
        """What the next report refers to."""
        self._row, self._words, self._codec, self._enter_scope = row, row.words, codec, enter
        self._middleware, self._queues, self._note, self._reclaim = middleware, queues, note, reclaim
        self._directory = Directory()
        self._callers_cwd = cwd
        self._own_cwd = self._directory.now()  # The initializer may have moved, and that stands.
        self._cwd: bytes | None = None
        self._key = b""
        self._scope = Entered(None, "", None)
        self._function: Any = None
        self._seeder: Seeder | None = None
        self._claim: Claim | None = None
        self._identity: tuple[Claim, Identity] | None = None
        self._work: tuple[Claim, BatchPayload] | None = None

    def run(self, claim: Claim) -> tuple[int, bytes]:
        """The kind and payload of the job's report."""
        _, mode, _, key, payload = self._claim = claim
        self.done += 1
        try:
            if key != self._key:
                self._enter(key)
            if self._cwd is not None and self._directory.now() != self._cwd:
                os.chdir(self._cwd)
            if mode == ARGS and not self._middleware:
                value = self._function(*_loads(payload))
            elif mode == BATCH:
                return self._run_items(self._run_batch, claim)
            elif mode == CHUNK:
                return self._run_items(self._run_chunk, claim)
            else:
                value = self._call(claim)
            primitives.let_others_run()  # a job that is all C has not
            if state.leaving:
                raise Interrupted
            if type(value) in NUMBERS and len(packet := _dumps(value, MARSHAL_VERSION)) <= INLINE:
                return VALUE, packet
            return VALUE, self._pack(value, INLINE)
        except BaseException as error:
            return ERROR, self._pack_error(error, INLINE)

    def describe(self) -> CurrentJob | None:
        claim = self._claim
        if claim is None or claim[0] != self._row.ticket:
            return None
        job_id, name, queue, attempt, _, seed = (
            self._identity[1] if self._identity and self._identity[0] is claim else Identity()
        )
        if self._work and self._work[0] is claim:
            work, at = self._work[1], self._row.items
            job_id = work.ids[at] if work.ids else generated_id(work.map, work.start + at)
            seed = None if work.seed is None else (work.seed, work.start + at)
        return CurrentJob(
            generated_id(claim[0]) if job_id is None else job_id,
            name or self._scope.name,
            queue or self._queues[self._row.queue],
            attempt or claim[2],
            self._row.index,
            seed and job_seed(*seed),
        )

    def _enter(self, key: bytes) -> None:
        self._key, self._seeder = b"", None
        self._words[STARTED] += _IMPORT_ALLOWANCE
        state.loading = True
        try:
            self._scope = self._enter_scope(key)
        finally:
            state.loading = False
            self._words[STARTED] = monotonic_ns()
        self._key, self._function, cwd = key, self._scope.function, self._scope.cwd
        self._cwd = self._own_cwd if cwd and cwd == self._callers_cwd else cwd

    def _call(self, claim: Claim) -> Any:
        fn, payload = self._scope.function, claim[4]
        if claim[1] == ARGS:
            args, kwargs, nbytes = marshal.loads(payload), {}, len(payload)
            if type(fn) is Recipe:
                fn, args = fn.split(args)
        else:
            packet = self._codec.detach(payload, borrow=True)
            sent, args, kwargs, identity = self._load(packet)
            fn, nbytes = fn if sent is None else sent, size_of(packet)
            if identity or not self._scope.name:
                job_id, name, *rest = identity or Identity()
                self._identity = claim, Identity(job_id, name or self._scope.name or name_of(fn), *rest)
                if seed := self._identity[1].seed:
                    self._seeder = seeder = self._seeder or Seeder()
                    with seeder.restoring():
                        seeder.seed(*seed, fn, args, kwargs)
                        return self._through_middleware(fn, args, kwargs, nbytes)
        return self._through_middleware(fn, args, kwargs, nbytes) if self._middleware else fn(*args, **kwargs)

    def _through_middleware(self, fn: Any, args: Any, kwargs: Any, nbytes: int) -> Any:
        job = self.describe()
        assert job
        return call_through(
            self._middleware, JobInfo(job.id, job.name, job.queue, job.attempt, args, kwargs, nbytes), fn
        )

    def _run_items(
        self, run: Callable[[Claim, BatchPayload, Any], tuple[int, bytes]], claim: Claim
    ) -> tuple[int, bytes]:
        """`run` gets what to call for each item."""
        work, fn, row = BatchPayload(*self._load(claim[4])), self._scope.function, self._words
        self._work = claim, work._replace(entries=None)
        call, sizes, seed = fn, work.sizes, work.seed
        if sizes:
            call = lambda *args: self._through_middleware(fn, args, {}, sizes[row[ITEMS]])  # noqa: E731
        if work.errands:
            call = partial(self._run_errand, partial(_unless_leaving, call), work.errands, working_folder())
        if seed is None:
            return run(claim, work, call)
        self._seeder = seeder = self._seeder or Seeder()

        def seeded(*args: Any) -> Any:
            seeder.seed(seed, work.start + row[ITEMS], fn, args, {})
            return call(*args)

        with seeder.restoring():
            return run(claim, work, seeded)

    def _run_errand(self, call: Any, errands: Sequence[Errand], folder: str, *args: Any) -> Any:
        return run_errand(errands[self._words[ITEMS]], folder, call, args)

    def _run_batch(self, claim: Claim, work: BatchPayload, fn: Any) -> tuple[int, bytes]:
        """Each outcome is on the tray before the next item starts, so a crash costs one item."""
        entries, item_forms, star = work.entries[: self.allowance - self.done + 1], work.forms, work.star
        row, dumps = primitives.words(self._words), _dumps
        tray, result_forms = self._row.tray, self._row.forms
        times = self._row.times if work.timed else None
        unpacker = Unpacker(self._codec, item_forms, entries, work.preamble, self._view(work.cargo))
        packer: Packer | None = None
        result_forms[: len(entries)] = bytes([ATOM]) * len(entries)
        at = count = 0
        in_c, failed = type(fn) is not FunctionType, False
        row[STARTED] = now = began = monotonic_ns()
        self._row.times[0] = began
        row[BATCH_OF] = claim[0]
        deadline = began + OVERRUN
        for item in entries:
            try:
                if item_forms[count] != ATOM:
                    state.loading = True
                    try:
                        item = unpacker.load(count)
                    except Exception as error:
                        raise self._unloadable(error) from error
                    finally:
                        state.loading = False
                value = fn(*item) if star else fn(item)
                if in_c:
                    primitives.let_others_run()
                if state.leaving:
                    raise Interrupted
                if type(value) not in NUMBERS or len(outcome := dumps(value, MARSHAL_VERSION)) > ENTRY:
                    if packer is None:
                        packer = self._new_packer(len(entries) - count, work.room)
                    try:
                        result_forms[count], entry = packer.add(value)
                    except Exception as error:
                        raise self._unpicklable(value, error) from error
                    outcome = dumps(entry, MARSHAL_VERSION)
                    if packer.nbytes > _MOST_RESULT_BYTES:
                        deadline = 0
            except BaseException as error:
                result_forms[count], failed = forms.ERROR, True
                outcome = dumps(self._pack_error(error, ENTRY), MARSHAL_VERSION)
                deadline = 0 if work.stops_at_error else deadline
            end = at + len(outcome)
            tray[at:end] = outcome
            at = end
            if times is not None:
                times[count + 1] = monotonic_ns()
            # In this order, an item that the caller has seen overrun is the last: see `RingChannel.overrun`.
            row[STARTED] = NOT_YET
            row[ITEMS] = count = count + 1
            row[STARTED] = now = monotonic_ns()
            if now > deadline or at > _TRAY_FULL:
                break
        self.done += count - 1
        is_whole = count == len(item_forms) and not (failed or (packer is not None and packer.pins))
        cargo = packer.series.used if packer is not None and packer.series else 0
        ends = times[: count + 1].tolist() if times is not None else None
        report = result_forms[:count].tobytes(), tray[:at].tobytes(), cargo, now - began, ends
        return VALUE if is_whole else OUTCOMES, self._pack(report, INLINE)

    def _new_packer(self, expected: int, room: bytes | None) -> Packer:
        self._reclaim()
        packer = Packer(self._codec, expected, lambda _: self._view(room))
        self.results.append(Packed(b"", packer.pins, frozenset(), 0))
        return packer

    def _view(self, reference: bytes | None) -> memoryview | None:
        return self._codec.arena.view(reference) if reference else None

    def _run_chunk(self, claim: Claim, work: BatchPayload, fn: Any) -> tuple[int, bytes]:
        """Reports stretches of neighbouring items: how many, whether they failed, and one packet for them all."""
        (packet, first, end), star = work.entries, work.star
        whole = self._load(packet)
        row = primitives.words(self._words)
        stretches: list[tuple[int, bool, bytes]] = []
        results: list[Any] = []
        times = [monotonic_ns()]
        clocked, in_c = work.timed, type(fn) is not FunctionType
        for row[ITEMS], item in enumerate(whole if end - first == len(whole) else whole[first:end]):
            try:
                value = fn(*item) if star else fn(item)
                if in_c:
                    primitives.let_others_run()
                results.append(value)
            except BaseException as error:
                stretches += *self._stretch_of(results), (1, True, self._pack_error(error, ENTRY))
                results = []
            if clocked:
                row[STARTED] = now = monotonic_ns()
                times.append(now)
            if state.leaving:
                raise Interrupted
        return OUTCOMES, self._pack(
            ([*stretches, *self._stretch_of(results)], times if work.timed else None), INLINE
        )

    def _stretch_of(self, results: list[Any]) -> list[tuple[int, bool, bytes]]:
        try:
            plain = NUMBERS.issuperset(map(type, results))
            return [(len(results), False, self._pack((results, plain), ENTRY))] if results else []
        except pickle.PicklingError as error:
            return [(len(results), True, self._pack_error(error, ENTRY))]

    def _load(self, packet: Detached) -> Any:
        state.loading = True
        try:
            return self._codec.unpack(packet)
        except Exception as error:
            raise self._unloadable(error) from error
        finally:
            state.loading = False

    def _pack(self, value: Any, inline: int) -> bytes:
        self._reclaim()
        try:
            return self._kept(self._codec.pack(value, inline))
        except Exception as error:
            raise self._unpicklable(value, error) from error

    def _unloadable(self, error: Exception) -> Exception:
        name = self._scope.name
        what = f"an argument of job {name!r}" if name else "the job's function or an argument"
        return untravelled(pickle.UnpicklingError, what, error)

    def _unpicklable(self, value: Any, error: Exception) -> Exception:
        job = self.describe()
        if self._work and self._work[0] is self._claim and self._work[1].errands:
            value = open_parcel(value)[0]
        what = f"the result (a {type(value).__name__}) of job {job and job.name!r}"
        return untravelled(pickle.PicklingError, what, error)

    def _pack_error(self, error: BaseException, inline: int) -> bytes:
        if isinstance(error, self.fatal):
            raise error
        if state.leaving:
            raise error if isinstance(error, SystemExit) else Interrupted
        return self._kept(pack_error(self._codec, error, inline, self._note))

    def _kept(self, packed: Packed) -> bytes:
        if packed.pins:
            self.results.append(packed)
        return packed.packet


def _unless_leaving(call: Any, *args: Any) -> Any:
    """A job that has swallowed its interrupt has not succeeded, so its output must not be moved into place."""
    value = call(*args)
    if state.leaving:
        raise Interrupted
    return value
