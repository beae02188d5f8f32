"""From a command and a job's arguments to the words of a process."""

from __future__ import annotations

import difflib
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
_BRACES = re.compile(rf"\{{(?:{_PART})\}}|(?<!\$)\{{(?:[0-9]*=.*=|[^{{}}]+)\}}")
_NUMBER = re.compile(r"-?[1-9][0-9]{0,5}")
_NAME = re.compile(r"[^\W\d][\w-]*")
_AWK = ("{print}", "{next}", "{exit}")
_PATH = re.compile(r".*/.*|.*\.[A-Za-z]\w*|-[\w-]+=\0")
_PATTERN = re.compile(r"[][\\()^$*+?|]|^/.*/\w?$|^[sy](\W).*\1.*\1")
"""What gives away a regular expression, or a script of sed or awk."""

Filler = Callable[[Sequence[str], Mapping[str, Any], int], str]
"""From a job's arguments, its extras and its worker's index to a text."""


class Unfillable(Exception):
    """The command cannot run this job, and no further attempt would change that."""


class CommandTemplate:
    """A command's words. `width` is the number of arguments that each job of `map` has, and 0 for `run`.

    `names` are those of the columns. A placeholder of GNU parallel that cannot be filled raises `UsageError`. As
    text, it could make every job write to the same file.
    """

    def __init__(
        self, words: Sequence[str], width: int = 0, names: Sequence[str] = (), *, has_output: bool = False
    ) -> None:
        self.words, self.names = words, names
        self._width, self._has_output = width, has_output
        self.takes_one = self.takes_output = False
        """Whether a placeholder fits only a job of one argument, and whether one stands for the output."""
        found = [{each[0]: self._filler(each) for each in _BRACES.finditer(word)} for word in words]
        self._fillers = {text: filler for each in found for text, filler in each.items() if filler}
        self._filled = [index for index, each in enumerate(found) if any(each.values())]
        self.numbers_jobs, self.numbers_workers = "{#}" in self._fillers, "{%}" in self._fillers
        self.program = None if 0 in self._filled else words[0]
        """`None` if each job names its own."""

    def expand(self, arguments: Sequence[str], extras: Mapping[str, Any], worker: int = 0) -> list[str]:
        """Fill in the placeholders. If there are none, the arguments follow the command."""
        return self.fill(arguments, extras, worker) + ([] if self._fillers else [*arguments])

    def fill(self, arguments: Sequence[str], extras: Mapping[str, Any], worker: int = 0) -> list[str]:
        if refusal := extras.get("refusal"):
            raise Unfillable(refusal)
        if self.takes_one and len(arguments) > 1:
            raise Unfillable(
                f"it has {len(arguments):,} arguments, and a placeholder stands for only one; "
                f"'mpqueue push --each' makes a job of each argument"
            )

        def fill(found: re.Match[str]) -> str:
            filler = self._fillers.get(found[0])
            return filler(arguments, extras, worker) if filler else found[0]

        return [_BRACES.sub(fill, word) for word in self.words]

    def filled_texts(self, arguments: Sequence[str], extras: Mapping[str, Any], worker: int = 0) -> list[str]:
        """The words that placeholders have filled, and of those that are options, such as `-oa.png`, the values."""
        words = self.fill(arguments, extras, worker)
        filled = [words[index] for index in self._filled]
        values = [word.partition("=")[2] or word[2:] * word.startswith("-") for word in filled]
        return [*filled, *filter(None, values)]

    def _filler(self, found: re.Match[str]) -> Filler | None:
        """`None` is for braces that stay text."""
        text, inner = found[0], found[0][1:-1]
        name = inner if inner in self.names else re.sub(rf"(?:{_PART})\Z", "", inner, count=1)
        part = _PARTS[inner[len(name) :]]
        if name == "out" and self._has_output:
            self.takes_output = True
            return lambda _, extras, __: part(extras["output"])
        if not name:
            self.takes_one, index = True, 0
        elif name in self.names:
            if self.names.count(name) > 1:
                raise click.UsageError(
                    f"{text} could be either of the columns that the header calls {name!r}"
                )
            index = self.names.index(name)
        elif _NUMBER.fullmatch(name) and abs(int(name)) <= self._width:
            index = int(name) - (int(name) > 0)
        elif inner == "%":
            return lambda _, __, worker: str(worker + 1)
        elif inner == "#" and self._width:
            return lambda _, extras, __: str(extras["number"])
        else:
            self._refuse_unless_text(found, name)
            return None
        return lambda arguments, _, __: part(arguments[index])

    def _refuse_unless_text(self, found: re.Match[str], name: str) -> None:
        text, has_part = found[0], name != found[0][1:-1]
        is_word = text == found.string
        is_placed = has_part or is_word or _is_in_path(found)
        if re.fullmatch(r"\{[0-9]*=.*=\}", text):
            raise click.UsageError(f"{text} is a Perl expression of GNU parallel, which mpqueue does not run")
        if text == "{#}" or (_NUMBER.fullmatch(name) and is_placed):
            if not self._width:
                raise click.UsageError(f"only map has the placeholder {text}")
            raise click.UsageError(
                f"there is no column for {text}, since a job has {self._width}; split each line with --colsep SEP or "
                f"--csv, or give more lists after :::"
            )
        is_name = _NAME.fullmatch(name) or difflib.get_close_matches(name, self.names, cutoff=0.75)
        if self.names and is_name and is_placed and text not in _AWK:
            raise click.UsageError(
                f"there is no column for {text}; the header has {', '.join(map(repr, self.names))}"
            )
        if is_word and text == "{out}":
            raise click.UsageError("{out} goes with map's --output TEMPLATE")


def _is_in_path(found: re.Match[str]) -> bool:
    """Whether the braces are a part of a path, as in `out/{2}.png`, and not of a pattern, as in `s/a{2}/b/`."""
    before, after = (
        _BRACES.sub("x", each) for each in (found.string[: found.start()], found.string[found.end() :])
    )
    word = re.split(r"\s", before)[-1] + "\0" + re.split(r"\s", after)[0]
    return bool(_PATH.fullmatch(word)) and not _PATTERN.search(word)
