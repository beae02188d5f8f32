"""A mapped range of memory, as the base of NumPy arrays."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Hashable

from .arena import Bytes
from .segment import libc

_MS_SYNC = 4 if sys.platform == "linux" else 16


class Mapping:
    def __init__(self, address: int, size: int, source: Hashable, keep: object) -> None:
        self.address, self.size = address, size
        self.source = source
        """What another process needs to map the same memory, or `None` if this mapping is private."""
        self.keep = keep
        """What the memory depends on."""
        self.backed = size
        """How many of the bytes exist. Touching the others, beyond the end of a file, would raise SIGBUS."""
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    @classmethod
    def over(cls, memory: ctypes.Array[ctypes.c_char], source: Hashable) -> Mapping:
        return cls(ctypes.addressof(memory), len(memory), source, memory)

    def write(self, offset: int, contents: Bytes) -> None:
        ctypes.memmove(self.address + offset, bytes(contents), len(contents))

    def flush(self) -> None:
        if libc.msync(ctypes.c_void_p(self.address), ctypes.c_size_t(self.size), _MS_SYNC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
