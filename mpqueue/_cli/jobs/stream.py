"""A shell job's stdout or stderr. A worker fills it, and the runner prints and stores it."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import BinaryIO

KEPT = 1 << 20
"""Bytes of each stream that the store keeps. Longer output travels to the runner in a file."""


class JobOutput:
    """It is in memory or, once it is long, in the spool file at `path`, which exists only if it has any bytes."""

    def __init__(self, path: str, *, spilled: bool = False) -> None:
        self._path, self.spilled = path, spilled
        self.in_memory = bytearray()

    def add(self, chunk: bytes) -> None:
        self.in_memory += chunk
        if len(self.in_memory) > KEPT:
            self.spill()

    def spill(self) -> None:
        if self.in_memory:
            with open(self._path, "ab" if self.spilled else "wb") as file:
                file.write(self.in_memory)
            self.in_memory, self.spilled = bytearray(), True

    def open(self) -> BinaryIO:
        return (
            open(self._path, "rb")
            if self.spilled and os.path.exists(self._path)
            else io.BytesIO(self.in_memory)
        )

    def kept(self) -> str:
        """Its end, as the store keeps it."""
        with self.open() as source:
            skipped = source.seek(max(0, source.seek(0, os.SEEK_END) - KEPT))
            return f"[{skipped:,} earlier bytes were not kept]\n" * bool(skipped) + os.fsdecode(source.read())

    def discard(self) -> None:
        if self.spilled:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
