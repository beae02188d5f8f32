"""What C does in an instruction or one call. This is the only file that has a second form, `primitives.pyx`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial

from .segment import libc_with_gil

_getcwd = libc_with_gil["getcwd"]
_getcwd.restype = ctypes.c_void_p
_LONGEST_PATH = ctypes.c_size_t(8192)


def words(view: memoryview) -> memoryview:
    """For loads and stores of a view's 64-bit words, while nobody can release it. Compiled, it is a pointer."""
    return view


def let_others_run() -> None:
    """Handles signals, and hands the GIL to a thread that has waited for it. Any call of Python code does that."""


class Mutex:
    """The pthread mutex at an address. Each call returns 0, or an error's number."""

    def __init__(self, address: int) -> None:
        mutex = ctypes.byref(ctypes.c_char.from_address(address))
        self.take: Callable[[], int] = partial(libc_with_gil.pthread_mutex_trylock, mutex)
        self.give: Callable[[], int] = partial(libc_with_gil.pthread_mutex_unlock, mutex)


class Directory:
    """Reads the working directory. Unlike `os.getcwd`, it keeps the GIL."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_LONGEST_PATH.value)

    def now(self) -> bytes | None:
        return self._buffer.value if _getcwd(self._buffer, _LONGEST_PATH) else None
