"""From a command and a job's arguments to the words of a process."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence


def _without_extension(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]


_PARTS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": _without_extension,
    "/": _last_part,
    "//": lambda path: os.path.dirname(path.rstrip("/") or path[:1]) or ".",
    "/.": lambda path: _without_extension(_last_part(path)),
}


class SeveralArguments(Exception):
    """A job has several arguments, and the command has a placeholder for only one."""


class Template:
    """A command's words. `{1}` and its like are placeholders only up to `positions`, and text beyond it."""

    def __init__(self, words: Sequence[str], positions: int = 0) -> None:
        self.words = words
        numbers = "|".join(map(str, range(1, positions + 1)))
        self._placeholder = re.compile(rf"\{{(|{numbers})(|\.|/|//|/\.)\}}")
        found = [number for word in words for number, _ in self._placeholder.findall(word)]
        self._appends = not found
        self.takes_one = "" in found
        """Whether a placeholder has no number, so that it fits only a job of one argument."""
        self.program = None if self._placeholder.search(words[0]) else words[0]
        """`None` if each job names its own."""

    def expand(self, arguments: Sequence[str]) -> list[str]:
        """Fill in the placeholders. If there are none, the arguments follow the command."""
        if self._appends:
            return [*self.words, *arguments]
        if self.takes_one and len(arguments) > 1:
            raise SeveralArguments(
                f"it has {len(arguments):,} arguments, and a placeholder stands for only one; "
                f"'mpqueue push --each' makes a job of each argument"
            )

        def fill(found: re.Match[str]) -> str:
            return _PARTS[found[2]](arguments[int(found[1] or 1) - 1])

        return [self._placeholder.sub(fill, word) for word in self.words]
