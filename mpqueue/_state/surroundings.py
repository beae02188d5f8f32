"""Where a job runs, and where its modules come from."""

from __future__ import annotations

import sys
from collections.abc import Collection

from .._channel.primitives import Directory
from .._codec import modules


class Surroundings:
    def __init__(self, inherited_modules: Collection[str]) -> None:
        self._inherited = inherited_modules
        self._cwd: Directory | None = Directory()
        self._fixed_cwd: bytes | None = None
        self._module_count = -1
        self._path: list[str] = []
        self._known: tuple[bytes | None, list[str], dict[str, str]] = (None, [], {})

    def fix_directory(self, cwd: bytes | None) -> None:
        """For a pool that does not follow. With `None`, a worker stays wherever its jobs have moved it."""
        self._cwd, self._fixed_cwd = None, cwd

    def now(self) -> tuple[bytes | None, list[str], dict[str, str]]:
        """The working directory, `sys.path`, and the files of the user's modules that workers must import.

        It is the same object for as long as they are the same.
        """
        cwd = self._fixed_cwd if self._cwd is None else self._cwd.now()
        known = self._known
        if cwd != known[0] or len(sys.modules) != self._module_count or sys.path != self._path:
            count, path = len(sys.modules), list(sys.path)
            files = {name: file for name, file in modules.own_files().items() if name not in self._inherited}
            now = cwd, [entry for entry in path if type(entry) is str], files
            self._known = known if now == known else now
            self._module_count, self._path = count, path
        return self._known
