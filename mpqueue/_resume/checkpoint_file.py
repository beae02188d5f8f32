"""A checkpoint on disk: a line that names the format, and then records, which are only ever appended.

    ┌──────────┬─────┬───────┬────────────┬───────────────┬───────────────┬────────────────┬────────────┬───────┐
    │ checksum │ key │ basis │ item basis │ size of notes │ size of value │ value checksum │ notes      │ value │
    │ 8        │ 16  │ 8     │ 8          │ 4             │ 8             │ 8              │            │       │
    └──────────┴─────┴───────┴────────────┴───────────────┴───────────────┴────────────────┴────────────┴───────┘

The first checksum covers all up to the value, so the file can be listed without reading any value. A kill can only
leave a last record that is cut short, and the next run drops that.

On a disk that cannot keep the file private, the first line names a secret too, and the notes of each record start
with two signatures: one of its head, and one of its value.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator
from hmac import compare_digest

from xxhash import xxh3_64_digest

from .._state.forking.files import closed_in_forks
from .._tuples import NamedTuple
from ..errors import StoreError
from ..events import logger
from .signing import Signer, is_private, own_secret, path_of_secret

_KIND = b"mpqueue checkpoint, format "
_FORMAT_1, _FORMAT_2, _SIGNED = _KIND + b"1\n", _KIND + b"2\n", _KIND + b"2, signed by "
_CHECKSUM = 8
_FIELDS = struct.Struct("<16s8s8sIQ8s")
_WHOLE_HEAD = struct.Struct(f"<{_CHECKSUM}s{_FIELDS.format[1:]}")
_HEAD = _WHOLE_HEAD.size
_READ_AHEAD = 16384
_LONGEST_HEAD = 512  # as a rule. No more than that after the last record is taken for one that was cut short.
_STEP = 1 << 20


class InUse(StoreError):
    """Another map holds the file."""


class FileRecord(NamedTuple):
    start: int
    end: int
    key: bytes
    basis: bytes
    item_basis: bytes
    notes: bytes
    value_start: int
    value_checksum: bytes
    value_signature: bytes


class CheckpointFile:
    """It is locked for as long as it is open. Its methods raise `OSError`."""

    def __init__(self, path: str, label: str) -> None:
        """`path` has no symbolic link in it. `label` names the file in messages."""
        self._path, self._label = path, label
        self._window_start, self._window = 0, b""
        self._first_line = _FORMAT_2
        self._signer: Signer | None = None
        self._verifies = False
        self._file = self._open()
        try:
            self.size = self._check()
            """Where the next record goes."""
            with contextlib.suppress(FileNotFoundError):  # A kill may have left it behind.
                os.unlink(self._replacement)
        except BaseException:
            self._file.close()
            raise

    @property
    def _replacement(self) -> str:
        return f"{self._path}.mpqueue-new"

    def encode(
        self, key: bytes, basis: bytes, item_basis: bytes, notes: bytes, value: bytes
    ) -> tuple[bytes, ...]:
        """The pieces of a record."""
        length = len(notes) + (2 * Signer.SIZE if self._signer else 0)
        fields = _FIELDS.pack(key, basis, item_basis, length, len(value), xxh3_64_digest(value))
        if self._signer:
            notes = self._signer.sign(value) + notes
            notes = self._signer.sign(b"head" + fields + notes) + notes
        return xxh3_64_digest(head := fields + notes), head, value

    def records(self) -> Iterator[FileRecord]:
        """All that are whole, in order. The file is cut off after the last of those."""
        start = len(self._first_line)
        while start < self.size and (record := self.record_at(start)) and record.end <= self.size:
            yield record
            start = record.end
        if start < self.size:
            if record is None and self.size - start > _LONGEST_HEAD:
                logger.warning(
                    "%s is damaged: the results in its last %d bytes are lost", self._label, self.size - start
                )
            self.truncate(start)

    def record_at(self, start: int) -> FileRecord | None:
        """The record that starts there, unless it is damaged."""
        data, at = self._window, start - self._window_start
        if not 0 <= at <= len(data) - _HEAD:
            data, at = self._read(start, _HEAD), 0
            if len(data) < _HEAD:
                return None
        expected, key, basis, item_basis, length, size, checksum = _WHOLE_HEAD.unpack_from(data, at)
        if at + (head := _HEAD + length) > len(data):
            data, at = self._read(start, min(head, self.size - start)), 0
        if xxh3_64_digest(data[at + _CHECKSUM : at + head]) != expected:
            return None
        notes, signature = data[at + _HEAD : at + head], b""
        if self._signer:
            own, notes = notes[: Signer.SIZE], notes[Signer.SIZE :]
            if not self._is_signed(b"head" + data[at + _CHECKSUM : at + _HEAD] + notes, own):
                return None
            signature, notes = notes[: Signer.SIZE], notes[Signer.SIZE :]
        fields = start, start + head + size, key, basis, item_basis, notes, start + head, checksum, signature
        return tuple.__new__(FileRecord, fields)

    def value_of(self, record: FileRecord) -> bytes | None:
        """`None` if it is damaged."""
        value = self._read(record.value_start, record.end - record.value_start)
        is_whole = xxh3_64_digest(value) == record.value_checksum
        return value if is_whole and self._is_signed(value, record.value_signature) else None

    def append(self, pieces: list[bytes]) -> None:
        self.size = _write(self._file, b"".join(pieces), self.size)

    def truncate(self, size: int) -> None:
        self.size, self._window = size, b""
        self._file.truncate(size)

    def rewrite(self, records: Iterable[FileRecord]) -> None:
        """Replace the file, in one step, by one that has only these records."""
        new = _open(self._replacement, os.O_EXCL)
        try:
            fcntl.flock(new, fcntl.LOCK_EX)
            size = _write(new, self._first_line, 0)
            for record in records:
                for start in range(record.start, record.end, _STEP):
                    size = _write(new, self._read(start, min(_STEP, record.end - start)), size)
            os.fsync(new)
            os.replace(self._replacement, self._path)
        except BaseException:
            new.close()
            os.unlink(self._replacement)
            raise
        old, self._file, self.size, self._window = self._file, new, size, b""
        old.close()

    def close(self) -> None:
        if not self._file.closed:
            with self._file as file:
                file.truncate(self.size)  # An append that failed may have left a part of a record.
                os.fsync(file)
                fcntl.flock(file, fcntl.LOCK_UN)  # A child that is being started may still have the file.

    def _open(self) -> io.FileIO:
        while True:
            file = _open(self._path, os.O_NONBLOCK)
            try:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise StoreError(f"{self._label} is not a regular file")
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The run that held it may have replaced it in the meantime.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                    return file
            except BaseException as error:
                file.close()
                if isinstance(error, BlockingIOError):
                    raise InUse(
                        f"{self._label} is in use by another map. Give each its own file, or end that one "
                        f"first: in this program, by calling close() on its results"
                    ) from None
                raise
            file.close()

    def _check(self) -> int:
        """Refuse the file unless it is empty, or a checkpoint that no one else can have written. Returns its size."""
        status, (line, end, _) = os.fstat(self._file.fileno()), self._read(0, _LONGEST_HEAD).partition(b"\n")
        line, self._window = line + end, b""
        if (
            not any(each.startswith(line) for each in (_FORMAT_1, _FORMAT_2))
            and line[: len(_SIGNED)] != _SIGNED
        ):
            kind = "has a newer format: upgrade mpqueue" if line.startswith(_KIND) else "is not a checkpoint"
            raise StoreError(f"{self._label} cannot be used, and was left as it is: the file {kind}")
        if not end and status.st_uid == os.geteuid():
            with contextlib.suppress(OSError):  # Some disks have fixed modes.
                os.fchmod(self._file.fileno(), 0o600)
        if not is_private(os.fstat(self._file.fileno())):
            self._trust_signatures(line if end else None, status)
        elif end and line.startswith(_SIGNED):  # It has been moved to a disk that keeps it private.
            self._first_line, self._signer = line, Signer(b"")
            with contextlib.suppress(OSError):
                self._signer = Signer(own_secret())
        if line != self._first_line:  # It is new, or of format 1, whose records stay as they are.
            _write(self._file, self._first_line, 0)
        return status.st_size if end else len(self._first_line)

    def _trust_signatures(self, line: bytes | None, status: os.stat_result) -> None:
        """For a file that is not private. `line` is its first, unless it is new."""
        with tempfile.TemporaryFile(dir=os.path.dirname(self._path)) as probe:
            has_modes = is_private(os.fstat(probe.fileno()))
        why = "others may write to it" if status.st_uid == os.geteuid() else "it belongs to another user"
        refusal = f"{self._label} is refused because {why}, and loading its results could run any code"
        if has_modes:
            raise StoreError(f"{refusal}. If you trust it, make it yours alone (chown, chmod 600)")
        try:
            self._signer, self._verifies = Signer(own_secret()), True
        except OSError as error:
            raise StoreError(
                f"{self._label} could not be resumed: its disk cannot keep it private, and the secret to sign it with "
                f"cannot be kept in {path_of_secret()!r} ({error.strerror}). Put the checkpoint on another disk"
            ) from error
        self._first_line = _SIGNED + self._signer.name + b"\n"
        if line not in (None, self._first_line):
            raise StoreError(
                f"{refusal}. Its disk has fixed modes, and it is not signed with the secret in {path_of_secret()!r}. "
                f"If you trust it, copy it to a disk that has modes, and use the copy after chmod 600"
            )

    def _is_signed(self, data: bytes, signature: bytes) -> bool:
        return not (self._signer and self._verifies) or compare_digest(self._signer.sign(data), signature)

    def _read(self, start: int, size: int) -> bytes:
        """Records are mostly wanted in their order, so it reads ahead."""
        if size > _READ_AHEAD:
            return b"".join(self._parts(start, size))
        if not 0 <= (at := start - self._window_start) <= len(self._window) - size:
            at, self._window_start, self._window = 0, start, os.pread(self._file.fileno(), _READ_AHEAD, start)
        return self._window[at : at + size]

    def _parts(self, start: int, size: int) -> Iterator[bytes]:
        while size and (part := os.pread(self._file.fileno(), size, start)):  # One read gives at most 2 GB.
            yield part
            start, size = start + len(part), size - len(part)


def _open(path: str, flags: int) -> io.FileIO:
    file = io.FileIO(path, "r+", opener=lambda name, usual: os.open(name, usual | os.O_CREAT | flags, 0o600))
    closed_in_forks.add(file)
    return file


def _write(file: io.FileIO, data: bytes, start: int) -> int:
    """Returns where the data ends."""
    view = memoryview(data)
    while view:
        written = os.pwrite(file.fileno(), view, start)
        view, start = view[written:], start + written
    return start
