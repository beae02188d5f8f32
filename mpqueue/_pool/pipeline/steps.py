"""Runs in a worker, or on a step's thread: takes values through neighbouring steps."""

from __future__ import annotations

import contextlib
import copy
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic_ns, perf_counter
from typing import Any, Literal

from xxhash import xxh3_64_intdigest

from ..._channel.scoreboard import MARK, STARTED
from ..._codec.values import NUMBERS, codecs
from ..._resume.errands import open_parcel, run_errand
from ..._resume.stamps import paths_of, possible_paths, stamp_of, texts_in, working_folder
from ..._state.following.pickling import LastingPickler
from ..._state.randomness.seeding import Seeder, job_seed
from ..._tuples import NamedTuple
from ..._worker.context import state, step_seed
from ...errors import Interrupted

Kind = Literal["map", "filter", "flat_map", "reduce"]
Place = tuple[int, ...]
"""A value's source index, and its number in each `flat_map` so far. Places sort as the nested loops go."""

TRACE = "_mpqueue_trace"
"""The attribute in which an exception takes its job's mark and tally to the run."""


class BatchMismatch(ValueError):
    """A batch's results do not line up with its values. It is not halved, since a smaller one might fit by chance."""


class Call(NamedTuple):
    """What a job needs of a step."""

    kind: Kind
    fn: Callable[..., Any]
    position: int
    seed: int | None


class StageFunction:
    """The function of a stage's jobs. It takes a value and its place, or for a batch or a group, lists of them.

    It returns the results after their places, the files that values have named, and each step's count and seconds.
    """

    def __init__(
        self, name: str, calls: Sequence[Call], codec: int, *, batched: bool, kept: bool, local: bool
    ):
        """Files are noted only if results are `kept`. A `local` job runs in the caller."""
        self.__qualname__, self.calls, self.codec = name, calls, codec
        self.batched, self.kept, self.local = batched, kept, local
        self.seeders: dict[int, Seeder] = {}

    def __call__(self, value: Any, place: Any, output: Any = None) -> Any:
        walk = _Walk(self, output)
        try:
            if self.calls[-1].kind == "reduce":
                walk.fold(value, place)
            elif self.batched:
                walk.batch(value, place)
            else:
                walk.push(0, place, value)
        except BaseException as error:
            walk.enter(walk.at)
            vars(error)[TRACE] = walk.base + walk.at, walk.done, walk.seconds
            raise
        walk.enter(walk.at)
        return walk.results, walk.files, walk.done, walk.seconds


class _Walk:
    """One job. Its *mark* counts the steps from the first of its first value."""

    def __init__(self, stage: StageFunction, output: Any) -> None:
        self.results: list[tuple[Place, Any]] = []
        self.files: list[tuple[int, str]] = []
        self.done, self.seconds = [0] * len(stage.calls), [0.0] * len(stage.calls)
        self.at = self.base = 0
        self._stage, self._calls, self._output, self._since = stage, stage.calls, output, perf_counter()
        self._words: Any = {} if stage.local or state.ring is None else state.ring.row.words
        self._generating = 0  # how many `flat_map` steps are in the middle of their values

    def enter(self, at: int) -> None:
        now = perf_counter()
        self.seconds[self.at] += now - self._since
        self.at, self._since = at, now
        self._words[MARK] = self.base + at

    def push(self, at: int, place: Place, value: Any) -> None:
        """Take the value through the steps from that one on."""
        if at and self._stage.kept:
            self.files += [(place[0], path) for path in possible_paths(texts_in(value)) if stamp_of(path)]
        if at == len(self._calls):
            # A generator may hand out the same buffer again, filled anew.
            self.results.append((place, capture(self._stage.codec, value)[0] if self._generating else value))
            return
        self.enter(at)
        kind, fn, _, seed = self._calls[at]
        if kind == "reduce":
            # The first may be in use elsewhere, and `combine` may edit it.
            self.results = [(place, fn(self.results[0][1], value) if self.results else copy.deepcopy(value))]
            self.done[at] += 1
        elif seed is None and self._output is None:
            self._pass_on(at, place, value, fn(value))
        else:
            with self._seeded(at, place, value):
                self._pass_on(
                    at, place, value, fn(value) if self._output is None else self._write(place, value)
                )

    def batch(self, values: list[Any], places: list[Place]) -> None:
        self.enter(0)
        with self._seeded(0, places[0], values):
            results = _one_for_each(self._calls[0].fn(values[:]), len(values))
            for place, value, result in zip(places, values, results, strict=True):
                self._pass_on(0, place, value, result)

    def fold(self, values: list[Any], place: Place) -> None:
        calls, words = self._calls, self._words
        if any(call.kind != "map" for call in calls[:-1]):
            quick, slow = [], values
        else:
            quick, slow = values[1:], values[:1]
        for value in slow:
            words[STARTED] = monotonic_ns()  # A time limit is for each value.
            self.push(0, place, value)
            self.base += len(calls)
        if quick:
            self._fold_quickly(quick, place)

    def _fold_quickly(self, values: list[Any], place: Place) -> None:
        """A short cut for steps that are all maps. It saves two microseconds for each value."""
        *maps, (last, combine) = enumerate([call.fn for call in self._calls])
        words, seconds, total, mark = self._words, self.seconds, self.results[0][1], self.base
        self.enter(0)
        since = monotonic_ns()
        try:
            for value in values:
                words[STARTED] = since
                for at, fn in maps:
                    words[MARK] = mark
                    value = fn(value)
                    seconds[at] += ((now := monotonic_ns()) - since) * 1e-9
                    since, mark = now, mark + 1
                words[MARK] = mark
                total = combine(total, value)
                seconds[last] += ((now := monotonic_ns()) - since) * 1e-9
                since, mark = now, mark + 1
        finally:
            count, self.at = divmod(mark, last + 1)
            self.base, self.done, self._since = mark - self.at, [count] * (last + 1), perf_counter()
        self.results = [(place, total)]

    def _pass_on(self, at: int, place: Place, value: Any, result: Any) -> None:
        kind = self._calls[at].kind
        if kind == "flat_map":
            self._generating += 1
            for number, each in enumerate(result):
                self.push(at + 1, (*place, number), each)
                self.enter(at)
            self._generating -= 1
        goes_on = kind == "map" or (kind == "filter" and bool(result))
        self.done[at] += 1
        if goes_on:
            self.push(at + 1, place, result if kind == "map" else value)

    @contextlib.contextmanager
    def _seeded(self, at: int, place: Place, value: Any) -> Iterator[None]:
        """Afterwards the generators are as they were, so that later steps do not disturb a `flat_map`."""
        _, fn, position, seed = self._calls[at]
        if seed is None:
            yield
            return
        number = xxh3_64_intdigest(repr((position, place)).encode())
        seeder, outer = self._stage.seeders.setdefault(at, Seeder()), step_seed.set(job_seed(seed, number))
        try:
            with seeder.restoring():
                seeder.seed(seed, number, fn, (value,), {})
                yield
        finally:
            step_seed.reset(outer)

    def _write(self, place: Place, value: Any) -> Any:
        parcel = run_errand(((), self._output), working_folder(), partial(_whole, self._calls[0]), (value,))
        result, _, outputs = open_parcel(parcel)
        self.files += [(place[0], path) for path in paths_of(outputs)]
        return result


def _one_for_each(returned: Any, count: int) -> list[Any]:
    if returned is None or isinstance(returned, Mapping | set | frozenset) or hasattr(returned, "columns"):
        got = f"a {type(returned).__name__}"  # A table would give its columns.
    elif len(results := list(returned)) != count:
        got = f"{len(results)} for {count}"
    else:
        return results
    raise BatchMismatch(f"a batch must give one result for each value, in their order, got {got}")


def _whole(call: Call, value: Any, path: Any) -> Any:
    """An output is moved into place after this, so its job must be over, and must not have swallowed an interrupt."""
    result = list(call.fn(value, path)) if call.kind == "flat_map" else call.fn(value, path)
    if state.leaving:
        raise Interrupted
    return result


def capture(codec: int, value: Any, *, up_to: float = math.inf) -> tuple[Any, int]:
    """The value, and its bytes. Up to that many, it is a copy. One that cannot be pickled fails only if it travels."""
    if type(value) in NUMBERS:
        return value, 0
    if type(value) is str or type(value) is bytes:
        return value, len(value)
    try:
        (pickler := LastingPickler(codecs[codec])).dump(value)
        nbytes = sum(map(len, pickler.pieces)) + sum(map(len, pickler.buffers))
        if nbytes <= up_to:
            value = pickle.loads(b"".join(pickler.pieces), buffers=map(bytearray, pickler.buffers))
    except Exception:
        return value, 0
    return value, nbytes
