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
from .ledger import VariableRecord

Stamp = tuple[int, ...]


class Caches:
    def __init__(self, records: Mapping[Variable, VariableRecord], values: Mapping[Variable, Any]) -> None:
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
        is_method = isinstance(variable[0], type)
        for code, _ in self._records[variable].snapshot.code if is_method and self._any_sent else ():
            uses = uses_of(code, code.co_varnames[0]) if code.co_argcount else ()
            names += [(*each, *use) for use in uses if use for each in self._instances.get(use[0], ())]
        named = [each for each, grade in self._inputs(names).items() if grade == NAMED]
        return tuple(sorted({self._records[variable].clears, *self._serials_of(named)} - {0}))

    def memos(self) -> Iterator[tuple[Variable, str, Stamp]]:
        """Each with the function that fills it. Workers need them before any copy, to note how they began."""
        for code, module, fill in self._fills():
            for root in self._instances.get(fill.chain[0], ()) if fill.local else [()]:
                memo = (*root, *fill.chain)
                if len(memo) == 2 or memo not in self._records:
                    continue
                if fill.in_place and not is_empty_container(self._values[memo]):
                    continue
                stamp = self._stamp_of_memo(root, code, module, fill) if self._any_sent else ()
                yield memo, f"{code.co_name} {code.co_firstlineno}", stamp

    def _stamp_of_memo(self, root: Path, code: CodeType, module: str, fill: Fill) -> Stamp:
        """Only what the code has read before it fills the memo counts, so that a model which it loads first stays
        loaded when a threshold changes. `root` is the instance that is the code's argument, if one is.
        """
        memo = (*root, *fill.chain)
        uses = [(*root, *each) for each in uses_of(code, fill.local, fill.end)] if fill.local else []
        # Jobs may keep a count or a list in the attribute. So unless the caller has left it unset, only a change
        # to the same instance empties it.
        instance, record = root or memo[:2], self._records[memo]
        inputs = [
            each
            for each, grade in self._inputs([*uses, *names_in(code, module, None, fill.end)]).items()
            if each[: len(instance)] == instance or (record.snapshot.state.is_empty and grade == NAMED)
        ]
        return tuple(sorted(self._serials_of(inputs) - {0, record.serial}))

    def _serials_of(self, variables: list[Variable]) -> set[int]:
        return {self._records[each].serial for each in variables}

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

    def __init__(self, records: Mapping[Variable, VariableRecord]) -> None:
        super().__init__()
        self._records = records

    def wants(self, path: Path) -> bool:
        return path in self._records

    def opens(self, variable: Variable, value: object) -> bool:
        return self._records[variable].snapshot.is_shallow

    def visit(self, variable: Variable, value: object, *, opened: bool) -> Iterable[Name]:
        return self._records[variable].snapshot.names
