"""From `run`'s command and a job's arguments to the words of a process."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

_PLACEHOLDER = re.compile(r"\{(|\.|/|//|/\.)\}")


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


def has_placeholder(word: str) -> bool:
    return bool(_PLACEHOLDER.search(word))


def expand(command: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """A word with placeholders stands once for each argument. With no such word, the arguments follow."""
    if not any(map(has_placeholder, command)):
        return [*command, *arguments]
    words = []
    for word in command:
        words += [_fill(word, argument) for argument in arguments] if has_placeholder(word) else [word]
    return words


def _fill(word: str, argument: str) -> str:
    return _PLACEHOLDER.sub(lambda found: _PARTS[found[1]](argument), word)
