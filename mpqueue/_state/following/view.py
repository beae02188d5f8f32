"""The outcome of an update: what workers are told, and what the caller checks before it tells them the same again."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

from ..looking.names import ASSIGNS, Name, Path
from ..looking.probe import Check
from ..reaching.reach import NAMED
from ..reaching.variables import Variable, namespace_at
from ..wire import FAIL, FAIL_ON_USE, KEEP, Binding, Memo, Route, Variables
from .caches import Caches
from .ledger import VariableRecord
from .pacing import Paced
from .update import Update

Entry = tuple[str, int, Check | None]
"""The name of a variable, the address of its value, and the check of what that holds."""
Holder = tuple[Mapping[str, Any] | None, Path, list[Entry]]
"""It comes with its namespace, unless that is an instance's, which would keep its attributes alive."""

_NO_VARIABLES = marshal.dumps(tuple(Variables([], None, [], [], [])))


class VariableView:
    """It keeps none of the caller's values alive."""

    def __init__(self, names: frozenset[Name]) -> None:
        """With no variables, as for an inline pool, or a job that a finaliser submits as the pool starts."""
        self.roots = self.names = names
        self.records: Mapping[Variable, VariableRecord] = {}
        self.as_forked, self.can_be_checked = False, True
        self.packet = _NO_VARIABLES
        """The `Variables`."""
        self.holders: list[Holder] = []
        self.sizes: list[tuple[Callable[[], Sized], int]] = []
        """Of the namespaces and lists of subclasses that are reached whole."""
        self.paced: list[Paced] = []
        """The checks of its large values."""
        self.pins: object = None

    @classmethod
    def of(cls, update: Update) -> VariableView:
        request = update.request
        view = cls(request.names)
        view.names, view.records, view.as_forked = frozenset(update.names), update.records, request.as_forked
        view.can_be_checked = not update.is_partial and (request.just_forked or not request.as_forked)
        view.packet, view.pins = _for_workers(update)
        view.holders = _holders(update)
        view.paced = [each.snapshot.paced for each in update.records.values() if each.snapshot.paced]
        listings: list[Callable[[], Sized]] = [partial(namespace_at, each) for each in update.listed]
        listings += [partial(type.__subclasses__, each) for each in update.parents]
        view.sizes = [(listing, len(listing())) for listing in listings]
        return view


def _holders(update: Update) -> list[Holder]:
    entries: dict[Path, list[Entry]] = {}
    for variable in update.grades:  # An instance comes before its attributes.
        seen, is_watched = update.records[variable].snapshot, variable not in update.unwatched
        if is_watched or update.ledger.follows:
            entry = variable[-1], seen.address, seen.check if is_watched else None
            entries.setdefault(variable[:-1], []).append(entry)
    return [(namespace_at(path) if len(path) == 1 else None, path, each) for path, each in entries.items()]


def _for_workers(update: Update) -> tuple[bytes, object]:
    """The `Variables`, and their pins."""
    records, ledger, number_of = update.records, update.ledger, update.ledger.number_of
    pins: list[object] = []

    def route_of(variable: Variable) -> Route:
        route, pin = ledger.route_of(variable)
        pins.append(pin)
        return route

    sent = sorted((each for each in records if records[each].sent), key=lambda each: records[each].serial)
    with_caches = [each for each in records if records[each].snapshot.has_caches]
    caches = Caches(records, update.values)
    memos = [
        Memo(number_of(each), route_of(each), (records[each].holder, records[each].serial), function, stamp)
        for each, function, stamp in (caches.memos() if ledger.follows else ())
    ]
    is_known = ledger.follows and not update.is_partial
    variables = Variables(
        bindings=[tuple(_binding(each, update)) for each in sent],
        reached=[*map(number_of, [*records, *update.listed])] if is_known else None,
        generators=[route_of(each) for each in update.grades if records[each].snapshot.has_generators],
        caches=[(number_of(each), route_of(each), caches.stamp_of(each)) for each in with_caches],
        memos=[*map(tuple, memos)],
    )
    return marshal.dumps(tuple(variables)), pins


def _binding(variable: Variable, update: Update) -> Binding:
    sent = update.records[variable].sent
    assert sent
    if sent.may_be_made and (ASSIGNS, variable[-1]) in update.names:
        on_failure = KEEP
    else:
        on_failure = FAIL if update.grades[variable] == NAMED else FAIL_ON_USE
    number, holder = update.ledger.number_of(variable), update.ledger.number_of(variable[:-1])
    return Binding(number, holder, tuple(sent.copy), sent.variables.index(variable), on_failure)
