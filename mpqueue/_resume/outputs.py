"""Outputs that are whole or absent: a job writes in a hidden folder, whose contents move into place if it succeeds.

The caller gives out the places, with `Outputs`. A worker writes to one, with `Staging`.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

from xxhash import xxh3_128_digest

from .stamps import working_folder
from .table import SEVERAL, Table

_HIDDEN = re.compile(r"\.mpqueue-[0-9a-f]{12}")
_MOST_FOLDERS = 4096
_OUTPUT, _ABOVE_OUTPUTS = 1, 2  # What a place is to the batch.


class Outputs:
    """Sees to it that no output of a batch replaces another, or an input. Items are told apart by their indexes."""

    def __init__(self, *, sweep: bool = True) -> None:
        self._folder, self._sweeps = working_folder(), sweep
        self._readers, self._writers = Table(), Table()
        self._folders: set[str] = set()
        self._real = functools.lru_cache(_MOST_FOLDERS)(os.path.realpath)

    def note_inputs(self, index: int, paths: Iterable[str]) -> list[bytes]:
        """An item has been read. Returns the keys of its files."""
        keys = []
        for path in paths:
            if os.path.exists(place := os.path.join(self._folder, path)):
                links = [os.path.realpath(place)] if os.path.islink(place) else []
                for each in self._place_of(path), *links:
                    keys.append(key := _key(each))
                    self._readers.claim(key, index + 1)
                    # An output may be a folder, which would take the input with it.
                    for folder in _keys_above(each):
                        if self._readers.add(folder, SEVERAL):
                            break
        return keys

    def claim(self, index: int, paths: Sequence[str], output: str) -> None:
        """Give the output to the item that names these paths. Raises `ValueError` if it cannot have it."""
        inputs = self.note_inputs(index, paths)
        if os.path.basename(output) in ("", ".", "..") or "\0" in output:
            raise ValueError(f"an output must be a path that ends with a name, got {output!r}")
        key = _key(place := self._place_of(output))
        if (taken := self._writers.get(key)) == _OUTPUT:
            raise ValueError(f"the output {output!r} is also that of an earlier item")
        # A folder that is an output replaces all that was in its place.
        above = [
            *itertools.takewhile(lambda each: self._writers.get(each) != _ABOVE_OUTPUTS, _keys_above(place))
        ]
        if taken or any(map(self._writers.get, above)):
            raise ValueError(f"the output {output!r} holds that of an earlier item, or lies in it")
        if self._readers.get(key) not in (0, index + 1):
            raise ValueError(f"the output {output!r} would replace the input of another item")
        if _OUTPUT in map(self._writers.get, inputs):
            raise ValueError(f"the input for {output!r} is the output of an earlier item")
        self._writers.put(key, _OUTPUT)
        for each in above:
            self._writers.put(each, _ABOVE_OUTPUTS)
        if self._sweeps and (folder := os.path.dirname(place)) not in self._folders:
            if len(self._folders) == _MOST_FOLDERS:
                self._sweep_all()
            self._folders.add(folder)
            _sweep(folder)

    def close(self) -> None:
        self._sweep_all()  # A job of this batch may have crashed.
        self._readers.clear()
        self._writers.clear()

    def _sweep_all(self) -> None:
        while self._folders:
            _sweep(self._folders.pop())

    def _place_of(self, path: str) -> str:
        folder, name = os.path.split(os.path.join(self._folder, path.rstrip("/")))
        return os.path.join(self._real(folder), name)


class Staging:
    """A context manager for the hidden folder of one job, which is locked for as long as the job runs."""

    def __init__(self, output: str, folder: str) -> None:
        """A relative `output` starts at `folder`."""
        self._output, self._folder = output, folder
        self._beside, self._name = os.path.split(output)

    def __enter__(self) -> Staging:
        self._place = os.path.join(self._folder, self._beside or ".")
        os.makedirs(self._place, exist_ok=True)
        lock = None
        while lock is None:  # A sweep may take a new folder before it is locked.
            self.hidden_name = _hidden_name()
            os.mkdir(hidden := os.path.join(self._place, self.hidden_name))
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                lock = _lock(hidden)
        self._hidden, self._lock = hidden, lock
        self.path = os.path.join(self._beside, self.hidden_name, self._name)
        """Where the job is to write."""
        return self

    def __exit__(self, *_: object) -> None:
        try:
            shutil.rmtree(self._hidden, ignore_errors=True)
        finally:
            os.close(self._lock)

    def commit(self) -> list[str]:
        """Move all that was written into place, and return the paths of those files.

        The output itself goes last, so that its sidecars are there once it is.
        """
        names = os.listdir(self._hidden)
        if self._name not in names:
            instead = f", only to {', '.join(map(repr, sorted(names)[:3]))} beside it" if names else ""
            raise FileNotFoundError(
                errno.ENOENT, f"the job wrote nothing to its output{instead}", self._output
            )
        files = [os.path.join(self._beside, each) for each in _files_in(self._hidden)]
        for name in names:
            if name != self._name:
                _merge(os.path.join(self._hidden, name), os.path.join(self._place, name))
        new, old = os.path.join(self._hidden, self._name), os.path.join(self._place, self._name)
        if os.path.isdir(new) and os.path.isdir(old):  # No folder can be renamed over one that is in use.
            os.rename(old, os.path.join(self._hidden, _hidden_name()))
        os.replace(new, old)
        return files


def _hidden_name() -> str:
    return f".mpqueue-{os.urandom(6).hex()}"


def _lock(folder: str) -> int:
    """Raises `BlockingIOError` if it is locked already, and `FileNotFoundError` if it has been swept."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.stat(folder)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _sweep(folder: str) -> None:
    """Remove the hidden folders that killed jobs have left."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for hidden in [entry.path for entry in entries if _HIDDEN.fullmatch(entry.name)]:
            with contextlib.suppress(OSError):
                lock = _lock(hidden)
                try:
                    shutil.rmtree(hidden)
                finally:
                    os.close(lock)


def _files_in(top: str) -> Iterator[str]:
    for folder, _, names in os.walk(top):
        yield from (os.path.join(folder, name)[len(top) + 1 :] for name in names)


def _merge(source: str, target: str) -> None:
    """Many jobs may write their sidecars to one folder, such as `masks`."""
    if os.path.isdir(source) and not os.path.islink(source):
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(source):
            _merge(os.path.join(source, name), os.path.join(target, name))
    else:
        os.replace(source, target)


def _key(place: str) -> bytes:
    return xxh3_128_digest(os.fsencode(place))


def _keys_above(place: str) -> Iterator[bytes]:
    """Those of the folders in which the place lies, from the nearest."""
    while place != (place := os.path.dirname(place)):
        yield _key(place)
