"""A map's checkpoint: finds the results that earlier runs have kept, and keeps the new ones.

A result's key is the hash of its item, and of how many equal items came before it. A record replaces any earlier one
with its key. One that is out of date stays in the file until then, or until a map has run to its end, so that a user
who is told of a discard can still stop the run and undo the edit.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from xxhash import xxh3_128_digest

from .._channel.mutex import Mutex
from .._codec.exceptions import describe
from .._codec.portable import PortableCodec
from .._resume.array_contents import RecentArrays, SharedContents
from .._resume.fingerprint import SCALARS, Fingerprinter, hash_scalar
from .._resume.freshness import FILES_CHANGED, Basis, BasisBuilder, announce_discards
from .._resume.stamps import are_current, possible_paths, stamps_of, unpack_stamps, working_folder
from .._state.names import Name
from .._state.owners import Variable, label_of, namespace_of
from .._state.snapshot import Snapshot
from .._tuples import NamedTuple
from ..errors import StoreError
from ..events import logger
from .checkpoint_file import CheckpointFile, InUse, Record, encode
from .key_table import KeyTable

_BASIS = bytes(16)
"""The key of a record whose value is the text of a basis."""
_NO_BASIS = Basis({})
_INDEX_SIZE = 8
"""The notes of a record are the item's index, if that counts, and then its stamps."""
_PATIENCE = 2.0
"""Seconds for which a map waits for an earlier one of this process to let go of the file."""
_WRITE_SIZE = 1 << 20

_open: weakref.WeakValueDictionary[str, Checkpoint] = weakref.WeakValueDictionary()


class Kept(NamedTuple):
    """A result of an earlier run that is up to date."""

    value: Any
    nbytes: int


class Entry(NamedTuple):
    """What it takes to keep an item's result, as the item was when it was handed over."""

    key: bytes
    basis: Basis
    """Of the code and data that the item itself reaches, such as its class."""
    paths: Sequence[str]
    shared: Sequence[SharedContents]
    kept: Kept | None


_Result = tuple[int, Entry, bytes, Any]
"""An item's index, its entry, the stamps from its job's end, and its result."""


class Checkpoint:
    """One thread at a time calls `look_up`. Any may call `keep` and `close`."""

    def __init__(
        self,
        path: str,
        fn: Any,
        version: object,
        settings: Mapping[str, Any],
        *,
        by_index: bool,
        inline: bool,
        lazy: bool,
    ) -> None:
        """`settings` are those that bear on results. With `by_index`, so does an item's place in the map.

        Workers see the user's variables as they were at the call, but `inline` jobs see them as they are now.
        A `lazy` input, such as a generator, may write an item's files long after the call.
        """
        self.on_error: Callable[[], object] = tuple
        """Called when the file can no longer be used. `take_error` then says why."""
        self.is_abandoned: Callable[[], bool] = lambda: False
        """Whether its map has been cancelled, so that the next may take the file over."""
        self._folder = working_folder()
        self._errors: list[StoreError] = []
        self._label, self._versioned, self._inline = f"checkpoint {path!r}", version is not None, inline
        self._index_size, self._lazy = _INDEX_SIZE * by_index, lazy
        builder = BasisBuilder.of_map(fn, version, settings)
        self._basis, self._shared, self._recent = builder.basis(), builder.shared, RecentArrays()
        self._bindings: dict[Variable, Any] = builder.bindings() if inline else {}
        self._codec = PortableCodec()
        self._codec.add_classes(name for name in Snapshot(fn).names if isinstance(name, type))
        self._item_bases: dict[frozenset[Name], Basis] = {}
        self._stored_bases: dict[bytes, Basis] = {}
        self._counts: dict[bytes, int] = {}  # of the results that have each item basis
        self._waste = 0  # the bytes of the records that others replace
        self._out_of_date = 0
        self._warned: set[object] = set()
        self._keeping = True
        self._mutex, self._closed = Mutex(), threading.Event()
        with self._explained(), contextlib.ExitStack() as undo:
            self._file = self._take(place := os.path.realpath(path))
            undo.callback(self._file.close)
            self._scratch = undo.enter_context(self._file.scratch_file())
            self._load()
            self._first_new = self._file.size
            _open[place] = self
            undo.pop_all()

    # Opening.

    def _take(self, place: str) -> CheckpointFile:
        """A map whose loop was left still holds the file, until its running items have ended."""
        with contextlib.suppress(InUse):
            return CheckpointFile(place, self._label)
        if (holder := _open.get(place)) is not None:
            holder.give_way()
        return CheckpointFile(place, self._label)

    def _load(self) -> None:
        """List the file, and say what is out of date."""
        suspect = self._index()
        if 2 * self._waste > self._file.size and self._compact(lambda _: True):
            self._index()
        if suspect:
            reasons: Counter[str] = Counter()
            for basis, count in Counter(
                each.basis for each in self._latest() if self._is_stale(each)
            ).items():
                reasons[self._why_stale(basis)] += count
            self._out_of_date = reasons.total()
            announce_discards(self._label, reasons)
        if sum(self._counts.values()) > self._out_of_date:
            self._basis.announce_reuse(self._label)

    def _index(self) -> bool:
        """Returns whether any record is out of date, if only one that another replaces."""
        self._table, self._waste, suspect = KeyTable(self._scratch), 0, False
        self._stored_bases.clear()
        self._counts = counts = defaultdict[bytes, int](int)
        for record in self._file.records():
            if record.key == _BASIS:
                if read := self._file.read(record.start):
                    self._stored_bases[record.basis] = Basis.from_text(read[1])
                continue
            if earlier := self._table.set_offset(record.key, record.start):
                replaced = self._file.record_at(earlier)
                self._waste += replaced.end - replaced.start
                counts[replaced.item_basis] -= 1
            counts[record.item_basis] += 1
            suspect = suspect or self._is_stale(record)
        return suspect

    def _latest(self) -> Iterator[Record]:
        """The results that no other replaces."""
        return (each for each in self._file.records() if self._table.offset_of(each.key) == each.start)

    def _is_stale(self, record: Record) -> bool:
        """As far as that can be told without the item."""
        if record.basis != self._basis.digest:
            return True
        return bool(stamps := record.notes[self._index_size :]) and not are_current(stamps, self._folder)

    def _why_stale(self, basis: bytes) -> str:
        """For a record that is, given the digest of its basis."""
        if basis == self._basis.digest:
            return FILES_CHANGED
        return self._basis.changes_since(self._stored_bases.get(basis))

    # Finding results.

    def look_up(self, index: int, item: Any) -> Entry | None:
        """`None` is for an item whose result cannot be kept."""
        if type(item) in SCALARS:
            key, text = hash_scalar(item)
            return self._find(index, key, _NO_BASIS, possible_paths((text,)) if text else (), ())
        notes = Fingerprinter(arguments=True, recent=self._recent)
        try:
            key = notes.of(item)
            basis = self._basis_of(frozenset(notes.names)) if notes.names else _NO_BASIS
        except Exception as error:
            self._warn("item", f"the result of item {index} is not kept: {describe(error)}")
            return None
        if notes.handles:
            kind = type(notes.handles[0]).__name__
            self._warn("item", f"the result of item {index} is not kept: no later run has the {kind} in it")
            return None
        return self._find(
            index, key, basis, possible_paths(notes.texts) if notes.texts else (), notes.shared or ()
        )

    def _find(
        self, index: int, key: bytes, basis: Basis, paths: Sequence[str], shared: Sequence[SharedContents]
    ) -> Entry | None:
        try:
            with self._mutex:
                offset, earlier = self._table.count(key)
                if earlier:
                    key = xxh3_128_digest(b"%b%d" % (key, earlier))
                    offset = self._table.offset_of(key)
                read = self._file.read(offset) if offset else None
        except (OSError, ValueError) as error:  # The latter is for a file that has been closed.
            self._fail(error)
            return None
        kept = self._reuse(index, basis, paths, read) if offset else None
        # An entry lives long enough for the garbage collector to visit it, so it holds no list that it can spare.
        return tuple.__new__(Entry, (key, basis, () if kept else paths, shared, kept))

    def _basis_of(self, names: frozenset[Name]) -> Basis:
        if names not in self._item_bases:
            self._codec.add_classes(name for name in names if isinstance(name, type))
            builder = BasisBuilder()
            self._item_bases[names] = _NO_BASIS if self._versioned else builder.basis(names)
            if self._inline:
                self._bindings = builder.bindings() | self._bindings
        return self._item_bases[names]

    def _reuse(
        self, index: int, basis: Basis, paths: Sequence[str], read: tuple[Record, bytes] | None
    ) -> Kept | None:
        if read is None:
            self._discard(index, "it is damaged")
            return None
        record, data = read
        if record.basis != self._basis.digest:
            pass  # `_load` has announced it.
        elif record.item_basis != basis.digest:
            if count := self._counts.pop(record.item_basis, 0):
                why = basis.changes_since(self._stored_bases.get(record.item_basis))
                announce_discards(self._label, {why: count})
        elif self._index_size and not record.notes.startswith(self._notes(index, b"")):
            self._discard(index, "the item has moved, and with a seed its random numbers depend on its place")
        elif not paths or self._has_same_files(paths, record.notes[self._index_size :]):
            try:
                return tuple.__new__(Kept, (self._codec.loads(data), len(data)))
            except Exception as error:
                self._discard(index, "it no longer loads", f" ({describe(error)})")
        elif not (self._out_of_date and self._is_stale(record)):
            self._discard(index, FILES_CHANGED)
        self._waste += record.end - record.start
        return None

    def _has_same_files(self, paths: Sequence[str], stamps: bytes) -> bool:
        if stamps and not (self._lazy or self._out_of_date) and len(unpack_stamps(stamps)) == len(paths):
            return True  # `_load` has looked at them all.
        return stamps == stamps_of(paths, self._folder)

    def _notes(self, index: int, stamps: bytes) -> bytes:
        return index.to_bytes(_INDEX_SIZE, "little") + stamps if self._index_size else stamps

    def _discard(self, index: int, why: str, detail: str = "") -> None:
        """For what only shows when the item comes, and so cannot be counted beforehand."""
        self._warn(why, f"discarding the result of item {index}, and any like it, because {why}{detail}")

    # Keeping results.

    def keep(
        self, start: int, entries: Sequence[Entry | None], values: list[Any], failed: Container[int]
    ) -> None:
        """Keep the results of the items from index `start`, apart from those at the `failed` places.

        A value comes paired with its stamps if its item has paths. Those are taken off, in place.
        """
        results: list[_Result] = []
        for at, entry in enumerate(entries):
            if entry and at not in failed:
                values[at], stamps = values[at] if entry.paths else (values[at], b"")
                results.append((start + at, entry, stamps, values[at]))
        try:
            with self._mutex:
                self._check_bindings()
                self._check_shared(self._shared, thorough=False)
                self._append(results)
        except OSError as error:
            self._fail(error)

    def _append(self, results: list[_Result]) -> None:
        pieces: list[bytes] = []
        size, basis, stored = 0, self._basis, self._stored_bases
        for index, entry, stamps, value in results:
            if entry.shared:
                self._check_shared(entry.shared, thorough=False)
            if not self._keeping:
                return
            try:
                data = self._codec.dumps(value)
            except Exception as error:
                self._warn("result", f"the result of item {index} cannot be kept: {describe(error)}")
                continue
            for each in basis, entry.basis:
                if each.digest not in stored:
                    stored[each.digest] = each
                    pieces += encode(_BASIS, each.digest, b"", b"", each.text)
            pieces += encode(entry.key, basis.digest, entry.basis.digest, self._notes(index, stamps), data)
            if (size := size + len(data)) > _WRITE_SIZE:
                self._file.append(pieces)
                pieces, size = [], 0
        if pieces:
            self._file.append(pieces)

    def _check_bindings(self) -> None:
        """A result that a new value has made would pass for one of the old value in a later run."""
        for (owner, name), value in self._bindings.items():
            if namespace_of(owner).get(name) is not value:
                self._keeping = False
                label = label_of((owner, name))
                self._warn(
                    "variable", f"no more results are kept, because {label} was changed during the map"
                )

    def _check_shared(self, arrays: Iterable[SharedContents], *, thorough: bool) -> None:
        """A later run that skipped the jobs would lack what they have written."""
        if (self._keeping or thorough) and any(each.has_changed(thorough=thorough) for each in arrays):
            self._keeping = False
            self._file.truncate(self._first_new)
            self._warn(
                "shared",
                "this run's results are not kept, because a shared array was written to, which a later run could "
                "not restore. Return the data, or write it to a file and give version=",
            )

    # Closing.

    def close(self, *, complete: bool) -> None:
        """It is `complete` if the map has run to the end of its input."""
        with self._mutex:
            if self._closed.is_set():
                return
            try:
                with self._scratch, contextlib.closing(self._file):
                    self._check_shared([*self._shared, *self._recent.all()], thorough=True)
                    if (
                        complete
                        and self._keeping
                        and (self._out_of_date or 4 * self._waste > self._file.size)
                    ):
                        self._index()
                        self._compact(self._is_wanted)
            except OSError as error:
                self._fail(error)
            finally:
                self._keeping, self._shared, self._recent, self._bindings = False, [], RecentArrays(), {}
                self._closed.set()

    def give_way(self) -> None:
        """Another map wants the file. Wait a little for this one's end, and close it then if it is abandoned."""
        abandoned = self.is_abandoned()
        if not self._closed.wait(_PATIENCE) and abandoned:
            self.close(complete=False)

    def _is_wanted(self, record: Record) -> bool:
        return record.start >= self._first_new or not (self._out_of_date and self._is_stale(record))

    def _compact(self, wanted: Callable[[Record], bool]) -> bool:
        """Returns False if there is no room for the copy, which harms nothing."""

        def records() -> Iterator[Record]:
            bases: set[bytes] = set()
            for record in filter(wanted, self._latest()):
                bases.update((record.basis, record.item_basis))
                yield record
            yield from (each for each in self._file.records() if each.key == _BASIS and each.basis in bases)

        try:
            self._file.rewrite(records())
        except OSError:
            return False
        return True

    # Messages.

    def take_error(self) -> StoreError | None:
        """The caller is to raise or log it, since it is given out only once."""
        return self._errors.pop() if self._errors else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self._label} cannot be opened: {error.strerror}") from error

    def _fail(self, cause: Exception) -> None:
        self._keeping = False
        if "error" not in self._warned and not self._closed.is_set():
            self._warned.add("error")
            why = getattr(cause, "strerror", cause)
            error = StoreError(f"{self._label} cannot be written: {why}. The results in it are unharmed")
            error.__cause__ = cause
            self._errors.append(error)
            self.on_error()

    def _warn(self, subject: str, text: str) -> None:
        """There is one warning about each subject."""
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s: %s", self._label, text)
