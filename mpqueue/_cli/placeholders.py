"""From a command and a job's arguments to the words of a process."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click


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
_PART = "|".join(map(re.escape, _PARTS))
# `${1}` and `${#}` belong to a shell's script.
_CANDIDATE = re.compile(rf"\{{(?:{_PART})\}}|(?<!\$)\{{(?:[1-9][0-9]{{0,5}}(?:{_PART})|[#%]|[0-9]*=.*=)\}}")


class SeveralArguments(Exception):
    """A job has several arguments, and the command has a placeholder for only one."""


class Template:
    """A command's words. `lists` is the number of arguments that each job of `map` has, and 0 for `run`.

    A placeholder of GNU parallel that cannot be filled raises `UsageError`. As text, it could make every job
    write to the same file.
    """

    def __init__(self, words: Sequence[str], lists: int = 0) -> None:
        self.words = words
        self._lists = lists
        self._placeholders = {
            text for word in words for text in _CANDIDATE.findall(word) if self._is_placeholder(text)
        }
        self.takes_one = any(text[1:-1] in _PARTS for text in self._placeholders)
        """Whether a placeholder fits only a job of one argument."""
        self.numbers_jobs = "{#}" in self._placeholders
        self.program = words[0] if self._placeholders.isdisjoint(_CANDIDATE.findall(words[0])) else None
        """`None` if each job names its own."""

    def expand(self, arguments: Sequence[str], extras: Mapping[str, Any], worker: int = 0) -> list[str]:
        """Fill in the placeholders. If there are none, the arguments follow the command."""
        if not self._placeholders:
            return [*self.words, *arguments]
        if self.takes_one and len(arguments) > 1:
            raise SeveralArguments(
                f"it has {len(arguments):,} arguments, and a placeholder stands for only one; "
                f"'mpqueue push --each' makes a job of each argument"
            )

        def fill(found: re.Match[str]) -> str:
            if (text := found[0]) not in self._placeholders:
                return text
            if text in ("{#}", "{%}"):
                return str(extras["number"] if text == "{#}" else worker + 1)
            position, part = _split(text)
            return _PARTS[part](arguments[position - 1])

        return [_CANDIDATE.sub(fill, word) for word in self.words]

    def _is_placeholder(self, text: str) -> bool:
        if "=" in text:
            raise click.UsageError(f"{text} is a Perl expression of GNU parallel, which mpqueue does not run")
        if text[1:-1] in (*_PARTS, "%"):
            return True
        position, part = _split(text)
        if position <= self._lists:  # `{#}` counts as position 1, so that only `map` has it
            return True
        if not part:  # as in the regular expression `a{3}`
            return False
        if not self._lists:
            raise click.UsageError(f"only map has the placeholder {text}")
        raise click.UsageError(f"{text} needs {position} lists of arguments, each after :::")


def _split(placeholder: str) -> tuple[int, str]:
    """The number of its list, which is 1 unless it has one, and the rest."""
    part = placeholder[1:-1].lstrip("0123456789")
    return int(placeholder[1:-1].removesuffix(part) or 1), part
