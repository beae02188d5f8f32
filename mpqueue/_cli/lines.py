"""Reads a list of arguments, one on each line, from a file or a pipe."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator

import click

LONGEST_ARGUMENT = 128 * 1024 - 1
"""The most bytes that Linux passes to a program in one argument."""
_HAS_NUL = "has a NUL byte: add -0, or save the list as UTF-8"
_TOO_LONG = "is longer than the limit of 128 KiB for an argument"


def read_lines(source: io.BufferedReader, null: bool) -> Iterator[list[str]]:
    """Yield the lines that each read completes, so that jobs from a slow pipe start before it ends.

    A line that cannot be an argument raises `UsageError`, after all the lines before it.
    """
    rest, seen, more = b"", 0, True
    while more:
        more = bool(chunk := source.read1(1 << 16))
        lines = (rest + chunk).split(b"\0") if null else re.split(b"\r\n?|\n", rest + chunk)
        for index, line in enumerate(lines):
            if b"\0" in line or len(line) > LONGEST_ARGUMENT:
                if index:
                    yield _arguments(lines[:index], null)
                fault = _HAS_NUL if b"\0" in line else _TOO_LONG
                raise click.UsageError(f"line {seen + index + 1} {fault}")
        rest = lines.pop() if more else b""
        seen += len(lines)
        yield _arguments(lines, null)


def _arguments(lines: list[bytes], null: bool) -> list[str]:
    if not null:
        lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
    return [os.fsdecode(line) for line in lines if (line if null else line.strip())]
