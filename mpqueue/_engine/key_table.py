"""A hash table of bounded memory, in which a map of any length can look its items up.

Its first keys are in a dict, and the others in a temporary file. That is a row of buckets, each filled from its start.
When one is full, all of them are split in two.
"""

from __future__ import annotations

import ctypes
import io
import os
import struct

from .._channel.segment import libc_with_gil

_MOST_IN_MEMORY = 1 << 17  # They take 25 MB.
_ENTRY = struct.Struct("16sQQ")  # a key, its offset, and its count
_BUCKET = 64 * _ENTRY.size
_FREE = bytes(_ENTRY.size)

# The calls of `os` would hand the GIL to the pool's threads twice for each item, which costs ten times the look-up.
_pread, _pwrite = libc_with_gil["pread"], libc_with_gil["pwrite"]
_pread.argtypes = _pwrite.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long


class KeyTable:
    """From keys, which are hashes of 16 bytes, to an offset and a count. Both are 0 at first."""

    def __init__(self, file: io.FileIO) -> None:
        self._first: dict[bytes, tuple[int, int]] = {}
        self._file = file
        self._buckets = 1
        self._buffer = ctypes.create_string_buffer(_BUCKET)
        file.truncate(0)
        file.truncate(_BUCKET)

    def offset_of(self, key: bytes) -> int:
        if known := self._first.get(key):
            return known[0]
        return 0 if len(self._first) < _MOST_IN_MEMORY else self._find(key)[1]

    def set_offset(self, key: bytes, offset: int) -> int:
        """Returns the one that the key had."""
        return self._update(key, offset, 0)[0]

    def count(self, key: bytes) -> tuple[int, int]:
        """Add one to the key's count. Returns its offset, and the count that it had."""
        return self._update(key, 0, 1)

    def _update(self, key: bytes, new_offset: int, more: int) -> tuple[int, int]:
        if (known := self._first.get(key)) or len(self._first) < _MOST_IN_MEMORY:
            offset, count = known or (0, 0)
            self._first[key] = new_offset or offset, count + more
        else:
            place, offset, count = self._find(key)
            self._write(_ENTRY.pack(key, new_offset or offset, count + more), place)
        return offset, count

    def _find(self, key: bytes) -> tuple[int, int, int]:
        """Where the key's entry is or would go, its offset, and its count."""
        start = int.from_bytes(key[:4], "little") % self._buckets * _BUCKET
        bucket = self._read(start)
        if (at := bucket.find(key)) >= 0:
            _, offset, count = _ENTRY.unpack_from(bucket, at)
            return start + at, offset, count
        if (at := bucket.find(_FREE)) >= 0:  # The match may begin among the last entry's zeros.
            return start + at + -at % _ENTRY.size, 0, 0
        self._double()
        return self._find(key)

    def _double(self) -> None:
        size = self._buckets * _BUCKET
        byte, bit = divmod(self._buckets.bit_length() - 1, 8)
        for start in range(0, size, _BUCKET):
            halves: tuple[list[bytes], list[bytes]] = [], []
            for (entry,) in struct.iter_unpack(f"{_ENTRY.size}s", self._read(start)):
                if entry == _FREE:
                    break
                halves[entry[byte] >> bit & 1].append(entry)
            self._write(b"".join(halves[0]).ljust(_BUCKET, b"\0"), start)
            self._write(b"".join(halves[1]).ljust(_BUCKET, b"\0"), start + size)
        self._buckets *= 2

    # If the quick call fails, the one of `os` is made too, since it raises the right error.

    def _read(self, start: int) -> bytes:
        fd = self._file.fileno()
        whole = _pread(fd, self._buffer, _BUCKET, start) == _BUCKET
        return self._buffer.raw if whole else os.pread(fd, _BUCKET, start)

    def _write(self, data: bytes, start: int) -> None:
        if _pwrite(fd := self._file.fileno(), data, len(data), start) != len(data):
            os.pwrite(fd, data, start)
