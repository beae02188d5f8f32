"""Reads rows of arguments, as a spreadsheet saves them."""

from __future__ import annotations

import csv
import itertools
from collections import deque
from collections.abc import Iterator

import click

Cells = list[str]

_USUAL = {";": "';'", "\t": r"'\t'", ",": "','"}


class Columns:
    """It reads the first row at once, which says how many columns each has, and with a `header` what they are called.

    A row that cannot be a job raises `UsageError`, after all the rows before it.
    """

    def __init__(
        self, batches: Iterator[list[str]], separator: str | None, *, header: bool, quoted: bool
    ) -> None:
        """`batches` are of lines. If they are `quoted`, a cell in double quotes may hold anything."""
        self._batches, self._separator = batches, separator
        self._waiting: deque[str] = deque()
        self._line = self._row_line = 0
        lines = self._lines()
        if separator and quoted:
            self._rows: Iterator[Cells] = csv.reader(
                (f"{each}\n" for each in lines), delimiter=separator, strict=True
            )
        else:
            self._rows = (each.split(separator) if separator else [each] for each in lines)
        first = self._first_row()
        self.names = [each.strip() for each in first] if header else []
        self._length = self.width = len(first)
        """The number of arguments of a job. It is 0 if there is no row."""
        while self.names and not self.names[-1]:  # A spreadsheet saves the empty columns that were once used.
            self.names.pop()
            self.width -= 1
        self._header = first if header else None
        self._first = [first] if first and not header else []

    def batches(self) -> Iterator[list[Cells]]:
        """It waits for more input only between two batches, or inside a cell."""
        rows = self._first
        for lines in itertools.chain([[]], self._batches):
            self._waiting += lines
            try:
                while self._waiting:
                    if row := self._next_row():
                        rows.append(self._checked(row))
            except click.UsageError:
                yield rows
                raise
            yield rows
            rows = []

    def _lines(self) -> Iterator[str]:
        while self._waiting or (lines := next(self._batches, None)) is not None:
            if self._waiting:
                self._line += 1
                yield self._waiting.popleft()
            else:
                self._waiting += lines or ()

    def _first_row(self) -> Cells:
        while (row := self._next_row()) == [] or row == ["sep=", ""] or row == [f"sep={self._separator}"]:
            pass  # Excel reads the separator from a first line of that form.
        if row and len(row) == 1 and self._separator:
            for other in _USUAL.keys() - {self._separator}:
                if other in row[0]:
                    hint = f"if {_USUAL[other]} separates them, give --colsep {_USUAL[other]}"
                    raise self._fault(f"has only one column; {hint}")
        if row and row[1:] and all(each.startswith(" ") for each in row[1:]):
            hint = f"if the spaces belong to no cell, give --colsep '{self._separator} '"
            raise self._fault(f"has a space after each separator; {hint}")
        return row or []

    def _next_row(self) -> Cells | None:
        """It is empty for a blank one, and `None` at the end."""
        self._row_line = self._line + 1
        try:
            row = next(self._rows, None)
        except csv.Error as error:
            if "new-line" in str(error):
                raise self._fault(
                    "has a carriage return in it; save the file with LF or CRLF line ends"
                ) from None
            raise self._fault(f"has a cell whose double quotes do not end with it ({error})") from None
        return [] if row and not any(map(str.strip, row)) else row

    def _checked(self, row: Cells) -> Cells:
        if len(row) not in (self.width, self._length) or any(row[self.width :]):
            first = "the header" if self._header else "the first row"
            raise self._fault(f"has {len(row)} column{'s' * (len(row) != 1)}, and {first} has {self.width}")
        if row == self._header:
            raise self._fault("repeats the header")
        return row[: self.width]

    def _fault(self, problem: str) -> click.UsageError:
        return click.UsageError(f"line {self._row_line} {problem}")
