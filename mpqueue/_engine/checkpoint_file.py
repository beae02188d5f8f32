"""A checkpoint on disk: a line that names the format, and then records, which are only ever appended.

    ┌──────────┬─────┬───────┬────────────┬───────────────┬───────────────┬────────────────┬────────────┬───────┐
    │ checksum │ key │ basis │ item basis │ size of notes │ size of value │ value checksum │ notes      │ value │
    │ 8        │ 16  │ 8     │ 8          │ 4             │ 8             │ 8              │            │       │
    └──────────┴─────┴───────┴────────────┴───────────────┴───────────────┴────────────────┴────────────┴───────┘

The first checksum covers all up to the value, so the file can be listed without reading any value. A kill can only
leave a last record that is cut short, and the next run drops that.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import stat
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_digest

from .._tuples import NamedTuple
from ..errors import StoreError
from ..events import logger

_KIND = b"mpqueue checkpoint, format "
_FIRST_LINE = _KIND + b"1\n"
_CHECKSUM = 8
_FIELDS = struct.Struct("<16s8s8sIQ8s")
_WHOLE_HEAD = struct.Struct(f"<{_CHECKSUM}s{_FIELDS.format[1:]}")
_HEAD = _WHOLE_HEAD.size
_READ_AHEAD = 16384
_LONGEST_HEAD = 512  # as a rule. No more than that after the last record is taken for one that was cut short.
_STEP = 1 << 20

_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class InUse(StoreError):
    """Another map holds the file."""


class Record(NamedTuple):
    start: int
    end: int
    key: bytes
    basis: bytes
    item_basis: bytes
    notes: bytes
    value_checksum: bytes


def encode(key: bytes, basis: bytes, item_basis: bytes, notes: bytes, value: bytes) -> tuple[bytes, ...]:
    head = _FIELDS.pack(key, basis, item_basis, len(notes), len(value), xxh3_64_digest(value)) + notes
    return xxh3_64_digest(head), head, value


class CheckpointFile:
    """It is locked for as long as it is open. Its methods raise `OSError`."""

    def __init__(self, path: str, label: str) -> None:
        """`path` has no symbolic link in it. `label` names the file in messages."""
        self._path, self._label = path, label
        self._window_start, self._window = 0, b""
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

    def scratch_file(self) -> io.FileIO:
        """A file with no name. It lies beside the checkpoint, since the folder for temporary files may be in memory."""
        file = tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(self._path))  # noqa: SIM115
        _files.add(file)
        return file

    def records(self) -> Iterator[Record]:
        """All that are whole, in order. The file is cut off after the last of those."""
        start = len(_FIRST_LINE)
        while start < self.size and (record := self._parse(start)) and record.end <= self.size:
            yield record
            start = record.end
        if start < self.size:
            if record is None and self.size - start > _LONGEST_HEAD:
                logger.warning(
                    "%s is damaged: the results in its last %d bytes are lost", self._label, self.size - start
                )
            self.truncate(start)

    def record_at(self, start: int) -> Record:
        """One that `records` has given."""
        record = self._parse(start)
        assert record
        return record

    def read(self, start: int) -> tuple[Record, bytes] | None:
        """A record and its value, unless they are damaged."""
        if (record := self._parse(start)) is None:
            return None
        value = self._read(at := start + _HEAD + len(record.notes), record.end - at)
        return (record, value) if xxh3_64_digest(value) == record.value_checksum else None

    def append(self, pieces: list[bytes]) -> None:
        self.size = _write(self._file, b"".join(pieces), self.size)

    def truncate(self, size: int) -> None:
        self.size, self._window = size, b""
        self._file.truncate(size)

    def rewrite(self, records: Iterable[Record]) -> None:
        """Replace the file, in one step, by one that has only these records."""
        new = _open(self._replacement, os.O_EXCL)
        try:
            fcntl.flock(new, fcntl.LOCK_EX)
            size = _write(new, _FIRST_LINE, 0)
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
        """Refuse the file unless it is empty or a checkpoint, and the user's alone. Returns its size."""
        status, line = os.fstat(self._file.fileno()), self._read(0, len(_FIRST_LINE))
        if not _FIRST_LINE.startswith(line):
            kind = "has a newer format: upgrade mpqueue" if line.startswith(_KIND) else "is not a checkpoint"
            raise StoreError(f"{self._label} cannot be used, and was left as it is: the file {kind}")
        is_new = line != _FIRST_LINE
        if status.st_uid != os.geteuid() or (status.st_mode & 0o022 and not is_new):
            why = "others may write to it" if status.st_uid == os.geteuid() else "it belongs to another user"
            raise StoreError(
                f"{self._label} is refused because {why}, and loading its results could run any code. "
                f"If you trust it, make it yours alone (chown, chmod 600)"
            )
        if not is_new:
            return status.st_size
        self._window = b""
        os.fchmod(self._file.fileno(), 0o600)
        return _write(self._file, _FIRST_LINE, 0)

    def _parse(self, start: int) -> Record | None:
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
        notes = data[at + _HEAD : at + head]
        return tuple.__new__(Record, (start, start + head + size, key, basis, item_basis, notes, checksum))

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
    _files.add(file)
    return file


def _write(file: io.FileIO, data: bytes, start: int) -> int:
    """Returns where the data ends."""
    view = memoryview(data)
    while view:
        written = os.pwrite(file.fileno(), view, start)
        view, start = view[written:], start + written
    return start


def _close_in_child() -> None:
    """A child shares the lock for as long as it has the file, and may outlive a killed caller."""
    for file in list(_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
