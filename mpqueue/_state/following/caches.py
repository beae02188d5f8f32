"""Tells workers when what their jobs have cached is out of date. The caller cannot see those caches.

Each has a *stamp*, which changes when something that went into the cache is copied. A *memo* is an attribute that
jobs fill, as with `if self._table is None`. The caller's `self._table = None` may change nothing in the caller.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from ..looking.names import Fill, Name, Path, fills_in, names_in, uses_of
from ..reaching.reach import NAMED, Reach
from ..reaching.variables import Variable
from ..wire import is_empty_container
from .ledger import Record

Stamp = tuple[int, ...]


class Caches:
    def __init__(self, records: Mapping[Variable, Record], values: Mapping[Variable, Any]) -> None:
        self._records, self._values = records, values
        self._any_sent = any(each.sent for each in records.values())
        self._instances: dict[str, list[Variable]] = defaultdict(list)
        """The opened instances that have a variable of each name."""
        for variable in records:
            if len(variable) > 2:
                self._instances[variable[-1]].append(variable[:-1])

    def stamp_of(self, variable: Variable) -> Stamp:
        """For the `lru_cache`s in a variable. It also changes when one of the caller's loses an entry."""
        names: list[Name] = [variable]
        for code, _ in self._records[variable].snapshot.code if isinstance(variable[0], type) else ():
            uses = uses_of(code, code.co_varnames[0]) if code.co_argcount else ()
            names += [(*each, *use) for use in uses if use for each in self._instances.get(use[0], ())]
        serials = (
            self._records[each].serial for each, grade in self._inputs(names).items() if grade == NAMED
        )
        return tuple(sorted({self._records[variable].clears, *serials} - {0}))

    def memos(self) -> Iterator[tuple[Variable, str, Stamp]]:
        """Each with the function that fills it. Only what that has read by then counts, so that a model which it
        loads first stays loaded when a threshold changes.
        """
        for code, module, (local, chain, end, in_place) in self._fills():
            for root in self._instances.get(chain[0], ()) if local else [()]:
                memo = (*root, *chain)
                if len(memo) == 2 or memo not in self._records:
                    continue
                if in_place and not is_empty_container(self._values[memo]):
                    continue
                uses = [(*root, *each) for each in uses_of(code, local, end)] if local else []
                # A count or a list may be a worker's own books, which a change to another variable must not wipe.
                instance, is_unset = root or memo[:2], self._records[memo].snapshot.state.is_empty
                serials = {
                    self._records[each].serial
                    for each, grade in self._inputs([*uses, *names_in(code, module, None, end)]).items()
                    if each[: len(instance)] == instance or (is_unset and grade == NAMED)
                }
                stamp = tuple(sorted(serials - {0, self._records[memo].serial}))
                yield memo, f"{code.co_name} {code.co_firstlineno}", stamp

    def _fills(self) -> Iterator[tuple[CodeType, str, Fill]]:
        for variable, record in self._records.items() if self._instances else ():
            is_property = type(self._values[variable]) is functools.cached_property
            for code, module in record.snapshot.code:
                if is_property and code.co_argcount:
                    yield code, module, Fill(code.co_varnames[0], variable[-1:], None, False)
                if any(name in self._instances for name in code.co_names):
                    yield from ((code, module, each) for each in fills_in(code, module))

    def _inputs(self, names: list[Name]) -> dict[Variable, int]:
        """The variables that the names reach, with their grades."""
        (inputs := _Inputs(self._records)).follow(names if self._any_sent else ())
        return inputs.grades


class _Inputs(Reach):
    """Walks the records of an update again, from some names."""

    def __init__(self, records: Mapping[Variable, Record]) -> None:
        super().__init__()
        self._records = records

    def wants(self, path: Path) -> bool:
        return path in self._records

    def opens(self, variable: Variable, value: Any) -> bool:
        return self._records[variable].snapshot.is_shallow

    def visit(self, variable: Variable, value: Any, *, opened: bool) -> Iterable[Name]:
        return self._records[variable].snapshot.names
