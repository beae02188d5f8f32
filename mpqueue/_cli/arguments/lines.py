"""Reads a list of arguments, one on each line, from a file or a pipe."""

from __future__ import annotations

import codecs
import io
import os
import string
from collections.abc import Iterator

import click

LONGEST_ARGUMENT = 128 * 1024 - 1
"""The most bytes that Linux passes to a program in one argument."""
_HAS_NUL = "has a NUL byte: add -0, or save the list as UTF-8"
_TOO_LONG = "is longer than the limit of 128 KiB for an argument"


def read_lines(source: io.BufferedReader, null: bool) -> Iterator[list[str]]:
    """The arguments, as `read_all_lines` gives them. A blank line is none, but an empty text before a NUL is."""
    for lines in read_all_lines(source, null):
        yield lines if null else [line for line in lines if line.strip(string.whitespace)]


def read_all_lines(source: io.BufferedReader, null: bool) -> Iterator[list[str]]:
    """Yield the lines that each read completes, so that jobs from a slow pipe start before it ends.

    A line that cannot be an argument raises `UsageError`, after all the lines before it.
    """
    rest, seen, more = b"", 0, True
    while more:
        more = bool(chunk := source.read1(1 << 16))
        lines = (rest + chunk).split(b"\0" if null else b"\n")
        for index, line in enumerate(lines):
            if b"\0" in line or len(line if null else line.removesuffix(b"\r")) > LONGEST_ARGUMENT:
                if index:
                    yield _decoded(lines[:index], null)
                fault = _HAS_NUL if b"\0" in line else _TOO_LONG
                raise click.UsageError(f"line {seen + index + 1} {fault}")
        rest = lines.pop() if more or not lines[-1] else b""
        seen += len(lines)
        yield _decoded(lines, null)


def _decoded(lines: list[bytes], null: bool) -> list[str]:
    if not null:
        lines = [line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r") for line in lines]
    return [*map(os.fsdecode, lines)]
