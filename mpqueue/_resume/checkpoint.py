"""A map's checkpoint: finds the results that earlier runs have kept, and keeps the new ones.

A result's key is the hash of its item, of its output's path, and of how many equal items came before it. A record
replaces any earlier one with its key. One that is out of date stays in the file until then, or until a map has run to
its end, so that a user who is told of a discard can still stop the run and undo the edit.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_128_digest

from .._codec.exceptions import describe
from .._codec.portable import PortableCodec
from .._mutex import Mutex
from .._tuples import NamedTuple
from ..errors import StoreError
from ..events import logger
from .array_contents import WRITES_LOST, RecentArrays, SharedContents
from .checkpoint_file import CheckpointFile, FileRecord, InUse
from .fingerprint import SCALARS, Fingerprinter, hash_scalar
from .freshness import Program
from .memmaps import Memmaps
from .rule import Basis, Item, Receipt, Rule, announce_discards, new_run
from .stamps import pack_stamps, possible_paths, unpack_stamps
from .table import Table

_BASIS, _MEMMAPS = bytes(16), b"\1" * 16
"""The keys of the records that are no results: the text of a basis, and what is known of memmaps."""
_NO_BASIS, _PLAIN_ITEM = Basis({}), Item()
_FORMAT_2 = b"\xff"
"""Ends the notes of a result, as it ended none in format 1."""
_NO_FILES = marshal.dumps((b"", b"", b"", ""), 2) + _FORMAT_2
_PATIENCE = 2.0
"""Seconds for which a map waits for an earlier one of this process to let go of the file."""
_WRITE_SIZE = 1 << 20

_open: weakref.WeakValueDictionary[str, Checkpoint] = weakref.WeakValueDictionary()


class Kept(NamedTuple):
    """A result of an earlier run that is up to date."""

    value: Any
    nbytes: int


class Pending(NamedTuple):
    """What it takes to keep an item's result, as the item was when it was handed over."""

    key: bytes
    item: Item
    basis: Basis
    """Of the code and data that the item itself reaches, such as its class."""
    shared: Sequence[SharedContents]


Result = tuple[int, Pending, Any, bytes, bytes]
"""An item's index and entry, its result, and the stamps of its inputs and outputs."""


class Checkpoint:
    """One thread at a time calls `look_up`. Any may call `keep` and `close`."""

    def __init__(
        self, path: str, program: Program, *, outputs_count: bool, by_index: bool, inline: bool, lazy: bool
    ) -> None:
        """With `by_index`, an item's place in the map bears on its result.

        Workers see the user's variables as they were at the call, but `inline` jobs see them as they are now.
        A `lazy` input, such as a generator, may write an item's files long after the call.
        """
        self.on_error: Callable[[], object] = tuple
        """Called when the file can no longer be used. `take_error` then says why."""
        self.is_abandoned: Callable[[], bool] = lambda: False
        """Whether its map has been cancelled, so that the next may take the file over."""
        self.read_before = 0
        """The time, in nanoseconds, before which a file must have been modified to count as only read by a job."""
        self._label, self._program = f"checkpoint {path!r}", program
        self._place_size, self._inline, self._lazy = 8 * by_index, inline, lazy
        self._codec, self._recent = PortableCodec(), RecentArrays()
        self._codec.add_classes(program.classes)
        self._bases: dict[bytes, Basis] = {}  # Those that are in the file.
        self._errors: list[StoreError] = []
        self._warned: set[str] = set()
        self._keeping, self._run = True, new_run()
        self._mutex, self._closed = Mutex(), threading.Event()
        place = os.path.realpath(path)
        # These lie beside the checkpoint, since the folder for temporary files may be in memory.
        self._offsets, self._repeats = Table(os.path.dirname(place)), Table(os.path.dirname(place))
        try:
            with contextlib.ExitStack() as self._resources:
                self._file = self._resources.enter_context(contextlib.closing(self._take(place)))
                self._resources.callback(self._offsets.clear)
                self._resources.callback(self._repeats.clear)
                self._load(outputs_count)
                self._first_new = self._file.size
                _open[place] = self
                self._resources = self._resources.pop_all()
        except OSError as error:
            raise StoreError(f"{self._label} cannot be opened: {error.strerror}") from error

    # Opening.

    def _take(self, place: str) -> CheckpointFile:
        """A map whose loop was left still holds the file, until its running items have ended."""
        with contextlib.suppress(InUse):
            return CheckpointFile(place, self._label)
        if (holder := _open.get(place)) is not None:
            holder.give_way()
        return CheckpointFile(place, self._label)

    def _load(self, outputs_count: bool) -> None:
        """List the file, and say what is out of date."""
        arrays = self._program.memmaps
        marks = [each for each in self._file.records() if each.key == _MEMMAPS] if arrays else []
        self._memmaps = Memmaps(arrays, self._file.value_of(marks[-1]) if marks else None)
        basis = self._program.basis.with_parts(self._memmaps.parts)
        self._rule = Rule(basis, self._bases, self._receipts, outputs_count)
        self._resources.callback(self._rule.close)
        suspect = self._index()
        if 2 * self._waste > self._file.size and self._compact(lambda _: True):
            self._index()
        reasons = Counter(filter(None, map(self._judge_alone, self._latest() if suspect else ())))
        announce_discards(self._label, reasons)
        self._out_of_date = reasons.total()
        if self._counts.total() > self._out_of_date:
            basis.announce_reuse(self._label)

    def _index(self) -> bool:
        """Returns whether any record is out of date, if only one that another replaces."""
        self._offsets.clear()
        self._bases.clear()
        self._counts: Counter[bytes] = Counter()  # The results that have each item basis.
        self._waste, suspect = 0, False  # The waste is the bytes of the records that others replace.
        for record in self._file.records():
            if record.key == _BASIS:
                if text := self._file.value_of(record):
                    self._bases[record.basis] = Basis.from_text(text)
                continue
            earlier = self._offsets.add(record.key, record.start)
            if earlier and (replaced := self._file.record_at(earlier)):
                self._offsets.put(record.key, record.start)
                self._waste += replaced.end - replaced.start
                self._counts[replaced.item_basis] -= record.key != _MEMMAPS
            self._counts[record.item_basis] += record.key != _MEMMAPS
            suspect = suspect or self._judge_alone(record) is not None
        return suspect

    def _latest(self) -> Iterator[FileRecord]:
        """The records that no other replaces, apart from those of bases."""
        return (each for each in self._file.records() if self._offsets.get(each.key) == each.start)

    def _receipts(self) -> Iterator[tuple[bytes, Receipt]]:
        own = (
            each
            for each in self._file.records()
            if each.basis == self._rule.basis.digest and each.key != _BASIS
        )
        return ((each.key, self._receipt(each)) for each in own)

    def _receipt(self, record: FileRecord) -> Receipt:
        """A record's notes are the item's place, if that counts, and a tuple. In format 1 it was the inputs alone."""
        if record.notes == _NO_FILES:
            return tuple.__new__(Receipt, (record.basis, b"", b"", b"", "", b"", b""))
        is_old = not record.notes.endswith(_FORMAT_2)
        if record.basis != self._rule.basis.digest:  # It is not known whether the place counted.
            return Receipt(record.basis, b"", None if is_old else b"")
        place, rest = record.notes[: self._place_size], record.notes[self._place_size :]
        files = (rest, None, b"", "") if is_old else marshal.loads(rest)
        return tuple.__new__(Receipt, (record.basis, *files[:4], place, b"".join(files[4:])))

    def _judge_alone(self, record: FileRecord) -> str | None:
        if record.key == _MEMMAPS or (record.notes == _NO_FILES and record.basis == self._rule.basis.digest):
            return None
        return self._rule.judge_alone(self._receipt(record))

    # Finding results.

    def look_up(self, index: int, value: object, output: str) -> Kept | Pending | None:
        """`None` is for an item whose result cannot be kept."""
        if not (described := self._describe(index, value)):
            return None
        key, item, basis, shared = described
        if output or self._place_size:
            item = item._replace(output=output, place=index.to_bytes(8, "little")[: self._place_size])
            key = xxh3_128_digest(key + b"/" + os.fsencode(output)) if output else key
        try:
            with self._mutex:
                if earlier := self._repeats.count(key):
                    key = xxh3_128_digest(b"%b%d" % (key, earlier))
                offset = self._offsets.get(key)
                kept = self._reuse(index, item, basis, offset) if offset else None
        except (OSError, ValueError) as error:  # The latter is for a file that has been closed.
            self._fail(error)
            return None
        return kept or tuple.__new__(Pending, (key, item, basis, shared))

    def _describe(
        self, index: int, value: object
    ) -> tuple[bytes, Item, Basis, Sequence[SharedContents]] | None:
        if type(value) in SCALARS:
            key, text = hash_scalar(value)
            item = tuple.__new__(Item, (possible_paths((text,)), b"", b"", "")) if text else _PLAIN_ITEM
            return key, item, _NO_BASIS, ()
        notes = Fingerprinter(arguments=True, recent=self._recent)
        try:
            key, order = notes.of(value), notes.order()
            basis = self._program.basis_of(notes.names, self._codec.add_classes) if notes.names else _NO_BASIS
        except Exception as error:
            self._warn("item", f"the result of item {index} is not kept: {describe(error)}")
            return None
        if notes.handles:
            kind = type(notes.handles[0]).__name__
            self._warn("item", f"the result of item {index} is not kept: no later run has the {kind} in it")
            return None
        item = Item(possible_paths(notes.texts), order) if notes.texts or order else _PLAIN_ITEM
        return key, item, basis, notes.shared or ()

    def _reuse(self, index: int, item: Item, basis: Basis, offset: int) -> Kept | None:
        if (record := self._file.record_at(offset)) is None or (data := self._file.value_of(record)) is None:
            self._discard(index, "it is damaged")
            return None
        receipt, listed = self._receipt(record), not (self._lazy or self._out_of_date)
        if record.basis == self._rule.basis.digest and record.item_basis != basis.digest:
            if count := self._counts.pop(record.item_basis, 0):
                earlier = self._bases.get(record.item_basis)
                announce_discards(self._label, {basis.changes_since(earlier, receipt): count})
        else:
            try:
                why = self._rule.judge(receipt, item, lambda: self._codec.loads(data), listed=listed)
                if not why:
                    if basis is not _NO_BASIS:
                        basis.announce_reuse(self._label)
                    return tuple.__new__(Kept, (self._codec.loads(data), len(data)))
            except Exception as error:
                self._discard(index, "it no longer loads", f" ({describe(error)})")
            else:
                if not (self._out_of_date and self._judge_alone(record)):  # `_load` has announced those.
                    self._discard(index, why)
        self._waste += record.end - record.start
        return None

    def _discard(self, index: int, why: str, detail: str = "") -> None:
        """For what only shows when the item comes, and so cannot be counted beforehand."""
        self._warn(why, f"discarding the result of item {index}, and any like it, because {why}{detail}")

    # Keeping results.

    def keep(self, results: list[Result]) -> None:
        try:
            with self._mutex:
                # A result that a new value has made would pass for one of the old value in a later run.
                if self._inline and (label := self._program.rebound()):
                    self._keeping = False
                    self._warn(
                        "variable", f"no more results are kept, because {label} was changed during the map"
                    )
                self._check_writes(self._program.shared, thorough=False)
                self._append(results)
        except OSError as error:
            self._fail(error)

    def _append(self, results: list[Result]) -> None:
        pieces: list[bytes] = []
        size, basis, encode = 0, self._rule.basis, self._file.encode
        for index, (key, item, item_basis, shared), value, inputs, outputs in results:
            if shared:
                self._check_writes(shared, thorough=False, memmaps=False)
            if not self._keeping:
                return
            try:
                data = self._codec.dumps(value)
            except Exception as error:
                self._warn("result", f"the result of item {index} cannot be kept: {describe(error)}")
                continue
            for each in basis, item_basis:
                if each.digest not in self._bases:
                    self._bases[each.digest] = each
                    pieces += encode(_BASIS, each.digest, b"", b"", each.text)
            files = inputs, outputs, item.order, self._run if outputs else ""
            read = self.read_before and [
                each for each in unpack_stamps(outputs) if each[2] < self.read_before
            ]
            notes = item.place + marshal.dumps((*files, pack_stamps(read)) if read else files, 2) + _FORMAT_2
            pieces += encode(key, basis.digest, item_basis.digest, notes, data)
            if (size := size + len(data)) > _WRITE_SIZE:
                self._file.append(pieces)
                pieces, size = [], 0
        if pieces:
            self._file.append(pieces)

    def _check_writes(
        self, arrays: Iterable[SharedContents], *, thorough: bool, memmaps: bool = True
    ) -> None:
        """A later run that skipped the jobs would lack what they have written, unless that is in a file."""
        if (self._keeping or thorough) and any(each.has_changed(thorough=thorough) for each in arrays):
            self._keeping = False
            self._file.truncate(self._first_new)
            self._warn("shared", WRITES_LOST)
        elif memmaps and self._keeping and (marks := self._memmaps.news(thorough=thorough)):
            self._file.append([*self._file.encode(_MEMMAPS, b"", b"", b"", marks)])

    # Closing.

    def close(self, *, complete: bool) -> None:
        """It is `complete` if the map has run to the end of its input."""
        with self._mutex:
            if self._closed.is_set():
                return
            try:
                with self._resources:
                    self._check_writes([*self._program.shared, *self._recent.all()], thorough=True)
                    is_wasteful = self._out_of_date or 4 * self._waste > self._file.size
                    if complete and self._keeping and is_wasteful:
                        self._index()
                        self._compact(self._is_wanted)
            except OSError as error:
                self._fail(error)
            finally:
                self._keeping, self._recent, self._memmaps = False, RecentArrays(), Memmaps([], None)
                self._program.let_go()
                self._closed.set()

    def give_way(self) -> None:
        """Another map wants the file. Wait a little for this one's end, and close it then if it is abandoned."""
        abandoned = self.is_abandoned()
        if not self._closed.wait(_PATIENCE) and abandoned:
            self.close(complete=False)

    def _is_wanted(self, record: FileRecord) -> bool:
        return record.start >= self._first_new or not (self._out_of_date and self._judge_alone(record))

    def _compact(self, wanted: Callable[[FileRecord], bool]) -> bool:
        """Returns False if there is no room for the copy, which harms nothing."""

        def records() -> Iterator[FileRecord]:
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
        return self._errors.pop() if self._errors else None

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
