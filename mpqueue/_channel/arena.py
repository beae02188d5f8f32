"""Blocks for payloads that do not fit in a slot.

Two sparse files hold them: one in shared memory, and one on disk for what passes the budget or finds shared
memory full. Each writer has a region of both to itself and keeps its tables in private, so a kill leaves
nothing to repair: the next worker in that seat starts the region afresh.

    file:   │ shared arrays │ caller's region │ worker 0 │ worker 1 │ ...
    block:  │ the buffers' sizes │ body │ buffer │ buffer │ ... │

The caller, the shared arrays and the workers each have a third. The length of the file in shared memory never
changes, and tells every process how much that is: terabytes, unless `ulimit -f` allows less.

Small blocks, and those on disk, are written and read by system calls. Large ones in shared memory go through
mappings that are kept, which is more than twice as fast. Their pages are reserved first, so that a full
/dev/shm is an error and never SIGBUS.
"""

from __future__ import annotations

import array
import contextlib
import errno
import itertools
import mmap
import os
import struct
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .._mutex import Mutex, held_here
from .segment import LINUX, addresses_are_limited, discard, discard_from, length_of, map_range

REFERENCE = struct.Struct("<B?2xIqqq")
"""A zero, on disk, number of buffers, offset, size of the body, a serial number that makes it unique."""

IN_USE = 256 << 20
"""How much a writer keeps in shared memory before it spills."""
KEPT = 256 << 20
"""How much freed space a writer keeps ready. Reused pages cost a fraction of fresh ones."""

SHARED_ARRAYS, CALLER, FIRST_WORKER = range(3)

_MAPPED = 1 << 18
_MOST_WINDOWS = 512
_LONG_COPY = 1 << 20
_KEPT_COPIES = 6
_STRIDE = 16 << 20
_NO_ROOM = errno.ENOSPC, errno.ENOMEM, errno.EFBIG
_LARGEST_CALL = 1 << 30  # the kernel moves less than 2 GB at a time

Bytes = bytes | bytearray | memoryview


class Block:
    """A stored payload. Its space is free again once this object is dropped."""

    __slots__ = ("__weakref__", "reference", "size")
    reference: bytes
    size: int


class _Extent(weakref.ref[Block]):
    """The space under a block."""

    __slots__ = ("backed", "capacity", "offset", "on_disk", "size")
    on_disk: bool
    offset: int
    capacity: int
    size: int
    backed: int


class Arena:
    """One writer's region, and a reader of all regions."""

    def __init__(self, files: tuple[int, int], region: int, workers: int) -> None:
        self.files = files
        """Indexed by `on_disk`."""
        self.make_room: Callable[[], bool] = bool
        """Called when a block fits in neither file. Returns whether blocks have been dropped meanwhile."""
        self._third = third = _whole_pages(length_of(files[False]) // 3)
        if region < FIRST_WORKER:
            start, size = region * third, third
        else:
            size = _whole_pages(third // workers)
            start = FIRST_WORKER * third + (region - FIRST_WORKER) * size
        self._region = start, start + size
        # In each file, new extents are cut from the gap between these two offsets.
        self._unused, self._end = [start, start], [start + size, start + size]
        self._free: tuple[dict[int, list[_Extent]], ...] = ({}, {})  # by capacity
        self._taken: dict[int, _Extent] = {}
        # The weak references' callback is a C method: Ctrl-C in Python code there would be swallowed.
        self._dropped: list[_Extent] = []
        self._windows: dict[tuple[int, int], memoryview] = {}
        # A worker cannot tell when to let go of these.
        self._copies: deque[Any] = deque(maxlen=_KEPT_COPIES if region == CALLER else 0)
        self._in_use = self._kept = 0
        self._few = 2 * workers + 2 if region == CALLER else 2
        self._budget = size if region == SHARED_ARRAYS else min(IN_USE, size // 2)
        self._keeps_pages = region == CALLER  # `trim_workers` takes those of a worker without telling it
        self._serials = itertools.count()
        self._mutex = Mutex()
        self._writes: set[Any] = set()
        self._closed = False
        self._pid = os.getpid()

    def store(self, body: Sequence[Bytes], buffers: Sequence[memoryview] = ()) -> Block:
        """Copy a body, given in pieces, and flat buffers into a block."""
        size = body_size = sum(map(len, body))
        if buffers:
            sizes = array.array("q", map(len, buffers))
            body = [sizes.tobytes(), *body, *buffers]
            size += sum(sizes) + 8 * len(sizes)
        # A few blocks are always allowed, so that the largest payloads, too, keep all workers busy.
        on_disk = self._in_use + size > self._budget and len(self._taken) >= self._few and self.files[1] >= 0
        while True:
            try:
                return self._write_to_either(on_disk, body, size, body_size, len(buffers))
            except OSError as error:
                if error.errno not in _NO_ROOM or not self.make_room():
                    raise

    def reserve(self, size: int) -> Block | None:
        """A block to be filled in place through its `view`, if shared memory has room for it."""
        size = max(size, mmap.PAGESIZE)  # a mapping starts at a page
        if not LINUX or self._in_use + size > self._budget:
            return None
        try:
            return self._write(False, None, size, size, 0)
        except OSError:
            return None

    def view(self, reference: bytes) -> memoryview:
        """The memory of a block from `reserve`. It outlasts the files."""
        _, _, _, offset, size, _ = REFERENCE.unpack(reference)
        return self._window(offset, size)

    def keeps_blocks(self) -> bool:
        """Whether a block that this process holds stays as it is. In a forked child, the parent may reuse it."""
        return self._closed or os.getpid() == self._pid

    def load(self, reference: bytes, *, borrow: bool = False) -> tuple[Bytes, list[Any]]:
        """Private, writable copies of a block's body and buffers.

        A reader that is done with the body while the block is still there may `borrow` it, which saves a copy.
        """
        _, on_disk, count, offset, size, _ = REFERENCE.unpack(reference)
        fd = self.files[on_disk]
        if not count and size < _MAPPED:
            return os.pread(fd, size, offset), []
        sizes = [size, *array.array("q", os.pread(fd, 8 * count, offset))]
        whole = 8 * count + sum(sizes)
        window = self._window(offset, whole) if _is_mapped(on_disk, whole) else None
        parts, at = list[Bytes](), 8 * count
        for each in sizes:
            if window is None:
                parts.append(part := bytearray(each))
                _read(fd, memoryview(part), offset + at)
            else:
                shared = window[at : at + each]
                parts.append(shared if borrow and not parts else self._private_copy(shared))
            at += each
        return parts[0], parts[1:]

    def trim(self) -> None:
        """Give all free space back to the system."""
        with self._mutex:
            self._collect()
            for free in self._free:
                for extent in itertools.chain.from_iterable(free.values()):
                    self._discard(extent)
            self._kept = 0
            self._windows = {}
            self._copies.clear()

    def trim_workers(self) -> None:
        """Give the workers' regions back to the system. No report may be on its way."""
        for on_disk, fd in enumerate(self.files):
            if fd >= 0 and not discard(fd, FIRST_WORKER * self._third, self._third):
                self._cut_short(on_disk)

    def _cut_short(self, on_disk: int) -> None:
        """Where no holes can be punched, the caller can still give back all that lies past its last block in use."""
        if not self._mutex.acquire(blocking=False):  # Whoever has it is about to submit a job.
            return
        try:
            self.trim()
            ends = (each.offset + each.capacity for each in self._taken.values() if each.on_disk == on_disk)
            discard_from(
                self.files[on_disk], _whole_pages(max(ends, default=self._region[0])) + mmap.PAGESIZE
            )
        finally:
            self._mutex.release()

    def in_use_here(self) -> bool:
        return any(map(held_here, (self._mutex, *self._writes)))

    def close(self) -> None:
        """Refuse further blocks, before the files are closed and their numbers mean something else."""
        with self._mutex:
            self._closed = True
        for writing in list(self._writes):
            with writing:
                pass

    def _private_copy(self, source: memoryview) -> Bytes:
        """A large one reuses the memory of a recent one that has been dropped, since new pages cost as much again."""
        if len(source) < _LONG_COPY or not (numpy := sys.modules.get("numpy")):
            return bytearray(source)
        target = numpy.empty(len(source), "B")  # NumPy asks for huge pages
        for _ in range(len(self._copies)):
            with contextlib.suppress(IndexError):  # another thread has taken it
                recent = self._copies.popleft()
                is_unused = sys.getrefcount(recent) == sys.getrefcount(target)
                if is_unused and recent.shape == target.shape and recent.flags.writeable:
                    target = recent
                    break
                self._copies.append(recent)
        target[:] = numpy.frombuffer(source, "B")
        if len(source) <= KEPT // _KEPT_COPIES and not (self._closed or addresses_are_limited()):
            self._copies.append(target)
        return target.data  # type: ignore[no-any-return]

    def _write_to_either(
        self, on_disk: bool, pieces: Sequence[Bytes], size: int, body_size: int, count: int
    ) -> Block:
        try:
            return self._write(on_disk, pieces, size, body_size, count)
        except OSError as error:
            # A full disk does not lift the budget, or a long queue would go on to fill the memory too.
            if error.errno not in ((errno.EFBIG,) if on_disk else _NO_ROOM) or self.files[1] < 0:
                raise
        return self._write(not on_disk, pieces, size, body_size, count)

    def _write(
        self, on_disk: bool, pieces: Sequence[Bytes] | None, size: int, body_size: int, count: int
    ) -> Block:
        block = Block()
        interrupting = held_here(self._mutex)  # this is a signal handler, and the tables are half written
        writing = Mutex()  # for `close` to wait on: other writers must not wait for the copy
        with writing:
            with self._mutex:
                if self._closed:
                    raise RuntimeError("the pool is closed")
                extent, backed = self._allocate(block, on_disk, size, reuse=not interrupting)
                self._writes.add(writing)
            try:
                if pieces is None or _is_mapped(on_disk, size):
                    self._write_mapped(pieces or (), size, extent.offset, backed)
                else:
                    try:
                        _write(self.files[on_disk], pieces, size, extent.offset)
                    except OSError as error:
                        if error.errno != errno.EFBIG or on_disk or not LINUX:
                            raise
                        # This process has lowered its limit on the size of files, which a mapping is free of.
                        self._write_mapped(pieces, size, extent.offset, backed)
            except OSError:
                discard(self.files[on_disk], extent.offset, extent.capacity)
                raise
            else:
                extent.backed = max(size, backed) if self._keeps_pages else 0
            finally:
                self._writes.discard(writing)
        block.size = size - 8 * count
        block.reference = REFERENCE.pack(0, on_disk, count, extent.offset, body_size, next(self._serials))
        return block

    def _write_mapped(self, pieces: Sequence[Bytes], size: int, offset: int, backed: int) -> None:
        if size > backed:
            os.posix_fallocate(self.files[False], offset + backed, size - backed)
        page = _whole_pages(offset)
        window = self._window(page, offset - page + size)[offset - page :]
        for piece in pieces:
            _copy(memoryview(piece), window)
            window = window[len(piece) :]

    def _window(self, offset: int, size: int) -> memoryview:
        key = offset, _capacity(size)
        if (window := self._windows.get(key)) is None:
            if addresses_are_limited():
                return memoryview(map_range(self.files[False], offset, size)).cast("B")
            if len(self._windows) >= _MOST_WINDOWS:
                self._windows = {}
            window = self._windows[key] = memoryview(map_range(self.files[False], *key)).cast("B")
        return window[:size]

    def _allocate(self, block: Block, on_disk: bool, size: int, *, reuse: bool) -> tuple[_Extent, int]:
        """Also returns how many of its bytes are known to have their pages."""
        if reuse and self._dropped:
            self._collect()
        capacity, backed = _capacity(size), 0
        if reuse and (free := self._free[on_disk].get(capacity)):
            last = free.pop()
            offset, backed = last.offset, last.backed
            self._kept -= last.size
        elif (offset := self._cut(on_disk, capacity)) < 0:
            if reuse:
                self._move_to_widest_gap(on_disk)
            if (offset := self._cut(on_disk, capacity)) < 0:
                start, end = self._region
                raise OSError(
                    errno.EFBIG,
                    f"the pool has no room for {size} more bytes: under the limit on the size of files (ulimit -f), "
                    f"this process's share of the pool's memory is {end - start} bytes",
                )
        extent = _Extent(block, self._dropped.append)
        extent.on_disk, extent.offset, extent.capacity, extent.size = on_disk, offset, capacity, size
        extent.backed = 0
        self._taken[id(extent)] = extent
        if not on_disk:
            self._in_use += size
        return extent, backed

    def _cut(self, on_disk: bool, capacity: int) -> int:
        """The offset of new space, or -1. Large blocks lie last, so that `_cut_short` can free them."""
        if capacity >= _MAPPED:
            # As below, the space is taken at once.
            self._end[on_disk] = offset = _whole_pages(self._end[on_disk] - capacity)
            return offset if offset >= self._unused[on_disk] else -1
        alignment = min(capacity, mmap.PAGESIZE)
        offset = self._unused[on_disk] + -self._unused[on_disk] % alignment
        self._unused[on_disk] = offset + capacity  # at once, before a signal handler can come between
        return offset if offset + capacity <= self._end[on_disk] else -1

    def _move_to_widest_gap(self, on_disk: bool) -> None:
        """Merge the free extents, whose sizes no longer suit. Only a region that `ulimit -f` has cut needs it."""
        self._end[on_disk] = 0  # until the last line, a signal handler finds no gap
        while self._free[on_disk]:
            for extent in self._free[on_disk].popitem()[1]:
                self._kept -= extent.size
                self._discard(extent)
        edges = list(self._region)
        for extent in list(self._taken.values()):
            if extent.on_disk == on_disk:
                edges += extent.offset, extent.offset + extent.capacity
        edges.sort()
        gaps = zip(edges[::2], edges[1::2], strict=True)
        _, self._unused[on_disk], self._end[on_disk] = max([(end - start, start, end) for start, end in gaps])

    def _collect(self) -> None:
        while self._dropped:
            extent = self._dropped.pop()
            del self._taken[id(extent)]
            if not extent.on_disk:
                self._in_use -= extent.size
            if self._kept > KEPT:
                self._discard(extent)
            self._kept += extent.size
            self._free[extent.on_disk].setdefault(extent.capacity, []).append(extent)

    def _discard(self, extent: _Extent) -> None:
        if extent.size and extent.capacity >= mmap.PAGESIZE:
            discard(self.files[extent.on_disk], extent.offset, extent.capacity)
        extent.size = extent.backed = 0


def _is_mapped(on_disk: bool, size: int) -> bool:
    return LINUX and size >= _MAPPED and not on_disk


def _whole_pages(size: int) -> int:
    return size - size % mmap.PAGESIZE


def _capacity(size: int) -> int:
    """Rounding up costs only addresses: pages that are never written do not exist."""
    return 1 << (size - 1).bit_length()


def _write(fd: int, pieces: Sequence[Bytes], size: int, offset: int) -> None:
    if len(pieces) < 512 and size < _LARGEST_CALL and os.pwritev(fd, pieces, offset) == size:
        return
    for piece in pieces:  # after a short write, this meets the error behind it
        rest = memoryview(piece)
        while rest:
            written = os.pwrite(fd, rest[:_LARGEST_CALL], offset)
            rest, offset = rest[written:], offset + written


def _read(fd: int, rest: memoryview, offset: int) -> None:
    while rest:
        if not (read := os.preadv(fd, [rest[:_LARGEST_CALL]], offset)):
            raise EOFError("a block of the pool's arena is cut short")
        rest, offset = rest[read:], offset + read


def _copy(source: memoryview, target: memoryview) -> None:
    """To the start of the target. Other threads can have the GIL during a long copy."""
    if len(source) >= _LONG_COPY and (numpy := sys.modules.get("numpy")):
        numpy.frombuffer(target, "B", len(source))[:] = numpy.frombuffer(source, "B")
        return
    for at in range(0, len(source), _STRIDE):
        stride = source[at : at + _STRIDE]
        target[at : at + len(stride)] = stride
