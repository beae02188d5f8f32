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
    STRETCHES,
    TRAY,
    VALUE,
)
from .._channel.primitives import Directory
from .._channel.ring import Claim
from .._channel.scoreboard import BATCH as BATCH_OF
from .._channel.scoreboard import ITEMS, NOT_YET, STARTED, Row
from .._codec.exceptions import pack_error, untravelled
from .._codec.forms import Form
from .._codec.functions import Recipe
from .._codec.naming import name_of
from .._codec.series import FEWEST, Reader, Series, pieces_among
from .._codec.values import MARSHAL_VERSION, NUMBERS, PICKLE, Codec, Detached, Packed, size_of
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
_TRAY_FULL = TRAY - 2 * ENTRY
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


class Items(NamedTuple):
    """The payload of a batch or a chunk. It travels as a plain tuple."""

    entries: Any
    """For a batch, each item as a scalar, a piece or a row, or `(packet,)`. For a chunk, a packet and a range."""
    constants: list[bytes] | None
    cargo: bytes | None
    """With `constants`, what it takes to load the pieces."""
    room: bytes | None
    """A block for the cargo of the results."""
    star: bool
    """Whether an item is a tuple of arguments."""
    map: int
    start: int
    """The index of the first item in its map."""
    ids: Sequence[Any] | None
    sizes: Sequence[int] | None
    """For middleware: the bytes of each item's arguments."""
    timed: bool
    """Whether the caller wants to know when the first item started, and when each ended."""
    careful: bool
    """For a batch, whether it ends at its first error. For a chunk, whether each item has a time limit."""
    seed: int | None
    errands: Sequence[Errand] | None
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
        self._callers_cwd, self._own_cwd = (
            cwd,
            self._directory.now(),
        )  # the initializer may have moved, and that stands
        self._cwd: bytes | None = None
        self._key = b""
        self._scope = Entered(None, "", None)
        self._function: Any = None
        self._seeder: Seeder | None = None
        self._claim: Claim | None = None
        self._identity: tuple[Claim, Identity] | None = None
        self._items: tuple[Claim, Items] | None = None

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
                return OUTCOMES, self._run_items(self._run_batch, claim)
            elif mode == CHUNK:
                return STRETCHES, self._run_items(self._run_chunk, claim)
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
        if self._items and self._items[0] is claim:
            items, at = self._items[1], self._row.items
            job_id = items.ids[at] if items.ids else generated_id(items.map, items.start + at)
            seed = None if items.seed is None else (items.seed, items.start + at)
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

    def _run_items(self, run: Callable[[Claim, Items, Any], bytes], claim: Claim) -> bytes:
        """`run` gets what to call for each item."""
        items, fn, row = Items(*self._load(claim[4])), self._scope.function, self._words
        self._items = claim, items._replace(entries=None)
        call, sizes, seed = fn, items.sizes, items.seed
        if self._middleware and sizes:
            call = lambda *args: self._through_middleware(fn, args, {}, sizes[row[ITEMS]])  # noqa: E731
        if items.errands:
            call = partial(self._run_errand, partial(_unless_leaving, call), items.errands, working_folder())
        if seed is None:
            return run(claim, items, call)
        self._seeder = seeder = self._seeder or Seeder()

        def seeded(*args: Any) -> Any:
            seeder.seed(seed, items.start + row[ITEMS], fn, args, {})
            return call(*args)

        with seeder.restoring():
            return run(claim, items, seeded)

    def _run_errand(self, call: Any, errands: Sequence[Errand], folder: str, *args: Any) -> Any:
        return run_errand(errands[self._words[ITEMS]], folder, call, args)

    def _run_batch(self, claim: Claim, items: Items, fn: Any) -> bytes:
        """Each outcome is on the tray before the next item starts, so a crash costs one item.

        An outcome is like an entry, but an error is `(packet, None)` and a series' sample `(packet, constants)`.
        """
        entries, star = items.entries[: self.allowance - self.done + 1], items.star
        row, tray, dumps = primitives.words(self._words), self._row.tray, _dumps
        times = self._row.times if items.timed else None
        reader = Reader(items.constants or [], self._view(items.cargo))
        load: Callable[[], Any] | None = None
        series: Series | None = None
        items_form: Form | None = None
        results_form: Form | None = None
        at = count = 0
        in_c = type(fn) is not FunctionType
        plain = True
        row[STARTED] = now = began = monotonic_ns()
        self._row.times[0] = began
        row[BATCH_OF] = claim[0]
        deadline = began + OVERRUN
        for item in entries:
            try:
                if type(item) is bytes and item[0] != PICKLE:
                    try:
                        items_form = self._form_from(reader) if items_form is None else items_form
                        item = items_form.rebuild(item)
                    except Exception as error:
                        raise self._unloadable(error) from error
                elif type(item) is bytes:
                    state.loading = True
                    try:
                        if load is None:
                            load = reader.open(pieces_among(entries[count:]))
                        item = load()
                    except BaseException as error:
                        load = None
                        if not isinstance(error, Exception):
                            raise
                        raise self._unloadable(cause := reader.cause_of(error)) from cause
                    finally:
                        state.loading = False
                elif type(item) is tuple:
                    item = self._load(item[0])
                value = fn(*item) if star else fn(item)
                if in_c:
                    primitives.let_others_run()
                if state.leaving:
                    raise Interrupted
                scalar = type(value) in NUMBERS or (type(value) is str and len(value) < ENTRY)
                if scalar and len(outcome := dumps(value, MARSHAL_VERSION)) <= ENTRY:
                    pass
                elif series and (piece := _row_of(results_form, value) or series.add(value)):
                    outcome = dumps(piece, MARSHAL_VERSION)
                elif series or len(entries) - count < FEWEST:
                    outcome, plain = dumps((self._pack(value, ENTRY),), MARSHAL_VERSION), False
                else:
                    sample, series = self._pack_sample(value, items.room)
                    outcome, plain = dumps(sample, MARSHAL_VERSION), False
                    results_form = series.form if series else None
            except BaseException as error:
                outcome, plain = dumps((self._pack_error(error, ENTRY), None), MARSHAL_VERSION), False
                deadline = 0 if items.careful else deadline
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
        ends = times[: count + 1].tolist() if times is not None else None
        cargo = series.used if series else 0
        self._kept(Packed(b"", series.pins if series else [], frozenset(), 0))
        return self._pack(
            (count, now - began, plain, at > _TRAY_FULL, tray[:at].tobytes(), cargo, ends), INLINE
        )

    def _form_from(self, reader: Reader) -> Form:
        state.loading = True
        try:
            return reader.form()
        finally:
            state.loading = False

    def _view(self, reference: bytes | None) -> memoryview | None:
        return self._codec.arena.view(reference) if reference else None

    def _pack_sample(self, value: Any, room: bytes | None) -> tuple[tuple[Any, ...], Series | None]:
        self._reclaim()
        try:
            packed, series = Series.pack_sample(self._codec, value, lambda _: self._view(room))
        except Exception as error:
            raise self._unpicklable(value, error) from error
        return (self._kept(packed), series.constants) if series else (self._kept(packed),), series

    def _run_chunk(self, claim: Claim, items: Items, fn: Any) -> bytes:
        """Returns stretches of neighbouring items: how many, whether they failed, and one packet for them all."""
        (packet, first, end), star = items.entries, items.star
        whole = self._load(packet)
        row = primitives.words(self._words)
        stretches: list[tuple[int, bool, bytes]] = []
        results: list[Any] = []
        times = [monotonic_ns()]
        clocked, in_c = items.timed or items.careful, type(fn) is not FunctionType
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
        return self._pack(([*stretches, *self._stretch_of(results)], times if items.timed else None), INLINE)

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
        if self._items and self._items[0] is self._claim and self._items[1].errands:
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


def _row_of(form: Form | None, value: Any) -> bytes | None:
    try:
        return None if form is None else form.flatten(value)
    except Exception:  # its pickle will say why
        return None
