"""Memory for shared arrays, which lives for as long as any process holds it.

The heap hands out parts of chunks, and each chunk is a block of the arena. A process that uses a chunk holds a
lease on it: a read lock on its first byte, taken through an open file description that only a mapping refers to.
So the kernel does the counting. A fork inherits the lease, a kill ends it, and it costs no descriptor.

The caller frees a chunk when it has dropped its own lease and finds no other. A worker takes a new lease only
while its job makes the caller keep one. A system that has no such locks frees nothing early.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections import deque
from collections.abc import Sequence

from .._mutex import Mutex, held_here
from .._tuples import NamedTuple
from .arena import REFERENCE, SHARED_ARRAYS, Arena, Block, Bytes
from .files import has_leases, is_leased, take_lease
from .mapping import Mapping
from .segment import addresses_are_limited, discard, map_range

UNPACKED = 1024
"""With this many chunks in use, small arrays begin to share one, for a process may have only 65,530 mappings."""

_PACKED_CHUNK, _LARGEST_PACKED = 1 << 20, 1 << 18
_ALIGNMENT = 64
_ZEROS = 1 << 20
_CHECKS = 16  # of leased chunks, for each allocation
_MOST_WINDOWS = 256


class Chunk(NamedTuple):
    pool: int
    on_disk: bool
    offset: int
    size: int
    serial: int


class Heap:
    """The caller's end, which allocates and frees."""

    def __init__(self, pool: int, files: tuple[int, int]) -> None:
        self._pool, self._pid = pool, os.getpid()
        self._arena = Arena(files, SHARED_ARRAYS, 1)
        self._files: weakref.WeakValueDictionary[bool, _ChunkFile] = weakref.WeakValueDictionary()
        self._mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()
        self._packing: weakref.ref[Mapping] | None = None
        self._packed = 0
        self._leased: deque[tuple[Chunk, Block, _ChunkFile]] = deque()  # dropped here, but held elsewhere
        self._mutex = Mutex()
        self._closed = False

    def allocate(self, size: int, contents: Bytes = b"") -> tuple[Mapping, int]:
        """A mapping, and the offset in it of `size` bytes: the contents, and then zeros."""
        self._collect(_CHECKS)
        # A signal handler that has interrupted the packing must not take the same place.
        if size > _LARGEST_PACKED or len(self._mappings) < UNPACKED or self.in_use_here():
            return self._new_chunk(size, contents), 0
        with self._mutex:
            mapping = self._packing() if self._packing else None
            if mapping is None or self._packed + size >= mapping.size:
                mapping = self._new_chunk(_PACKED_CHUNK, b"")
                self._packing, self._packed = weakref.ref(mapping), 0
            offset = self._packed
            self._packed += size + -size % _ALIGNMENT
        mapping.write(offset, contents)
        return mapping, offset

    def trim(self) -> None:
        """Free what other processes have let go of."""
        self._collect(len(self._leased))

    def is_empty(self) -> bool:
        return not (self._mappings or self._leased)

    def in_use_here(self) -> bool:
        return held_here(self._mutex) or self._arena.in_use_here()

    def close(self) -> None:
        """Refuse further allocations. Those that are in use stay valid, and are freed when they are dropped."""
        self._arena.close()
        with self._mutex:
            self._closed = True
        self.trim()

    def _new_chunk(self, size: int, contents: Bytes) -> Mapping:
        # Writing every page now reserves it. At least one, because a mapping begins on a page.
        size = max(size, mmap.PAGESIZE)
        block = self._arena.store([contents, *_zeros(size - len(contents))])
        _, on_disk, _, offset, _, serial = REFERENCE.unpack(block.reference)
        chunk = Chunk(self._pool, on_disk, offset, size, serial)
        with self._mutex:
            if self._closed:
                raise RuntimeError("the pool is closed")
            file = self._files.get(on_disk) or _ChunkFile(self._arena.files[on_disk])
            self._files[on_disk] = file
        mapping = Mapping.over(map_range(file.fd, offset, size), chunk)
        weakref.finalize(mapping, self._drop, [_lease(file.fd, offset)], chunk, block, file).atexit = False
        self._mappings.add(mapping)
        return mapping

    def _drop(self, lease: list[object], chunk: Chunk, block: Block, file: _ChunkFile) -> None:
        lease.clear()
        self._free(chunk, block, file)

    def _free(self, chunk: Chunk, block: Block, file: _ChunkFile) -> None:
        """The arena reuses the space once the block is dropped. This takes no lock, as a finalizer calls it."""
        if os.getpid() != self._pid:
            return
        if not is_leased(file.fd, chunk.offset):
            discard(file.fd, chunk.offset, chunk.size + -chunk.size % mmap.PAGESIZE)
        elif not self._closed:
            self._leased.append((chunk, block, file))

    def _collect(self, most: int) -> None:
        for _ in range(min(most, len(self._leased))):
            with contextlib.suppress(IndexError):  # another thread is collecting too
                # The entry stays in the queue meanwhile, or Ctrl-C here would drop a block that is leased.
                entry = self._leased[0]
                self._leased.rotate(-1)
                if self._closed or not is_leased(entry[2].fd, entry[0].offset):
                    with contextlib.suppress(ValueError):
                        self._leased.remove(entry)
                        self._free(*entry)


class HeapReader:
    """A worker's end."""

    def __init__(self, files: tuple[int, int]) -> None:
        self._files = files
        self._windows: dict[tuple[bool, int, int], Mapping] = {}

    def map(self, chunk: Chunk) -> Mapping:
        """Windows are kept, because faulting their pages in again costs as much as a copy. They hold no lease."""
        fd, place = self._files[chunk.on_disk], (chunk.on_disk, chunk.offset, chunk.size)
        if (window := self._windows.get(place)) is None:
            if len(self._windows) >= _MOST_WINDOWS:
                self._windows.clear()
            window = Mapping.over(map_range(fd, chunk.offset, chunk.size), None)
            if not addresses_are_limited():
                self._windows[place] = window
        return Mapping(window.address, chunk.size, chunk, (window, _lease(fd, chunk.offset)))


class _ChunkFile:
    """A descriptor that outlives the pool for as long as there are chunks to free through it."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd).atexit = False


def _lease(fd: int, offset: int) -> object:
    if not has_leases():
        return None
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)  # unlike `dup`, this makes a new description
    try:
        take_lease(own, offset)
        return map_range(own, offset, 1, mmap.PROT_READ)
    finally:
        os.close(own)


def _zeros(size: int) -> Sequence[bytes]:
    megabytes, rest = divmod(size, _ZEROS)
    return [bytes(min(size, _ZEROS))] * megabytes + [bytes(rest)]
