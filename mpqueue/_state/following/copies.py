"""Decides which of the changed variables go in one copy, and what to do where a copy would not be right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..._codec.exceptions import describe
from ..attributes import MISSING
from ..looking.kinds import Kind, anatomy_of, kind_of
from ..looking.look import ATOM_TYPES
from ..reaching.variables import Variable, is_librarys
from .ledger import UNKNOWN, Ledger, Sent, Start, VariableRecord
from .parcel import Change, Parcel

_DIFFERS = (
    "{} has changed, and jobs get a copy that may differ from it, since it {}. The pool could not restart instead, "
    "because {}. Call pool.restart() after such a change"
)


class Incomplete(Exception):
    """The walk has to be made again."""


class Copier:
    def __init__(
        self, ledger: Ledger, values: dict[Variable, Any], ask_for_restart: Callable[[str], str | None]
    ) -> None:
        """`ask_for_restart` is called where new workers would be better than a copy. It raises, or says why not."""
        self.records: dict[Variable, VariableRecord] = {}
        """Of the variables that need no new copy, or have got one."""
        self._ledger, self._values, self._ask_for_restart = ledger, values, ask_for_restart
        self._changes: list[Change] = []
        self._needs_another_pass = False
        self._linkable: dict[int, Variable] = {}  # Those of the records, by the addresses of their values.

    def keep(self, variable: Variable, record: VariableRecord) -> None:
        """The variable needs no further copy."""
        self.records[variable] = record
        if self._is_linkable(variable):
            self._linkable[record.snapshot.address] = variable

    def add(self, change: Change) -> None:
        """A module or an opened instance is copied at once, since its attributes depend on that."""
        cls = type(change.value)
        if not change.record.snapshot.is_shallow:
            self._changes.append(change)
        elif kind_of(cls) is Kind.MODULE or (anatomy_of(cls).plain and not is_librarys(change.variable)):
            self._send(self._parcel([change]))
        else:
            self._stop_opening(change.variable)

    def finish(self) -> None:
        """Copy the changed variables, and those whose copies no longer fit with them."""
        if self._needs_another_pass:
            raise Incomplete
        while self._changes or self._withdraw_outdated():
            self._withdraw_dependants()
            changes, self._changes = self._changes, []
            for group in _groups(changes) if self._ledger.template else _inner_first(_groups(changes)):
                while sharing := self._sharing(parcel := self._parcel(group)):
                    group = group + [self._withdraw(each) for each in sharing]
                self._send(parcel)

    def _parcel(self, changes: list[Change]) -> Parcel:
        only_atoms = all(id(type(each.value)) in ATOM_TYPES for each in changes)
        return Parcel(self._ledger, changes, {} if only_atoms else self._linkable)

    def _is_linkable(self, variable: Variable) -> bool:
        sent = self.records[variable].sent
        return _has_identity(self._values[variable]) and not (sent and sent.has_failed)

    def _sharing(self, parcel: Parcel) -> list[Variable]:
        """The other variables that hold a part of the parcel."""
        records = self.records.items() if parcel.parts else ()
        return [
            each
            for each, its in records
            if not (its.snapshot.is_shallow or parcel.parts.isdisjoint(its.snapshot.parts))
        ]

    def _withdraw_dependants(self) -> None:
        """Withdraw the copies that link to a changed variable, before a new copy can link to them in turn."""
        dependants: dict[Variable, list[Variable]] = {}
        for variable, record in self.records.items():
            for target in record.sent.links if record.sent else ():
                dependants.setdefault(target, []).append(variable)
        for change in self._changes:  # It grows meanwhile.
            linking = dependants.get(change.variable, ())
            self._changes += [self._withdraw(each) for each in linking if each in self.records]

    def _withdraw_outdated(self) -> bool:
        """A copy is outdated if a variable that it links to has changed or gone, or if another holds a part of it."""
        records = self.records
        holders = [
            (its.sent, parts) for its in records.values() if (parts := (its.sent or its.snapshot).parts)
        ]

        def is_outdated(sent: Sent) -> bool:
            if any(each not in records or records[each].serial != then for each, then in sent.links.items()):
                return True
            others = (parts for other, parts in holders if other is not sent)
            return bool(sent.parts) and not all(map(sent.parts.isdisjoint, others))

        outdated = [each for each, its in records.items() if its.sent and is_outdated(its.sent)]
        self._changes += map(self._withdraw, outdated)
        return bool(outdated)

    def _withdraw(self, variable: Variable) -> Change:
        """Take back the record of a variable that has not changed, but needs a new copy all the same."""
        if (record := self.records.pop(variable)).snapshot.is_shallow:
            # Its attributes have been compared as those of the old instance, so it is too late for a blank one.
            self._stop_opening(variable)
            raise Incomplete
        if self._linkable.get(address := record.snapshot.address) == variable:
            del self._linkable[address]
            for alias in [each for each, its in self.records.items() if its.snapshot.address == address]:
                self.keep(alias, self.records[alias])
        start = self._ledger.known_start(variable, record.snapshot, record.holder) or Start(UNKNOWN, {})
        return Change(variable, self._values[variable], record, record, start)

    def _stop_opening(self, variable: Variable) -> None:
        """From the next pass on, the value is looked at and copied whole."""
        self._ledger.unopened[variable], self._needs_another_pass = id(self._values[variable]), True

    def _send(self, parcel: Parcel, *, alone: bool = False) -> None:
        refusals = [] if parcel.is_offer else [each.record.snapshot.refusal for each in parcel.changes]
        refusal, flaw = next(filter(None, refusals), None), parcel.flaw()
        why = self._ask_for_restart(parcel.label) if flaw and not refusal else None
        warning = _DIFFERS.format(parcel.label, flaw, why) if why else ""
        sent: Sent | None = None
        try:
            sent = None if refusal else parcel.pack(self.records, warning)
        except Exception as error:
            refusal = describe(error)
        if sent is None and len(parcel.changes) > 1:
            for each in parcel.changes:
                self._send(self._parcel([each]), alone=True)
            return
        if sent is None:
            sent = self._do_without(parcel, str(refusal))
        elif warning and not parcel.is_offer:
            self._ledger.warn(parcel.label, warning)
        if sent and alone:  # It shares a part with a value that cannot be sent.
            sent = sent._replace(parts=frozenset())
        for variable, _, record, *_ in parcel.changes:
            self._ledger.records[variable] = record = record._replace(sent=sent)
            self.keep(variable, record)

    def _do_without(self, parcel: Parcel, error: str) -> Sent | None:
        """For a value that cannot be pickled. If it was only edited, workers keep what they have."""
        [(variable, _, record, earlier, start)] = parcel.changes
        if record.snapshot.refusal and not parcel.is_offer:
            return self._ledger.failure(variable, error)
        why = self._ask_for_restart(parcel.label)
        excuse = f", and the pool could not restart, because {why}" if why else ""
        warning = (
            f"jobs do not see the caller's edits of {parcel.label}, which cannot be pickled ({error}){excuse}"
        )
        if parcel.is_offer:
            return self._ledger.failure(variable, error, parcel.offer(warning), may_be_made=True)
        before, kept = (earlier.snapshot.state, earlier.sent) if earlier else (start.state, None)
        if before.address == record.snapshot.address and not (kept and kept.has_failed):
            self._ledger.warn(f"edit of {parcel.label}", warning)
            return kept and kept._replace(parts=frozenset(), links={})
        reason = self._ledger.codec.why_fresh or "it was set after the pool started"
        error = f"{error}. Workers have not inherited it, because {reason}{excuse}"
        return self._ledger.failure(variable, error, may_be_made=before.is_empty)


def _has_identity(value: object) -> bool:
    """Whether it matters that a copy holds this very object, and not an equal one."""
    if id(type(value)) in ATOM_TYPES or value is MISSING:
        return False
    if type(value) is tuple:  # Programs use them as sentinels.
        return bool(value)
    return kind_of(type(value)) not in (Kind.CONSTANT, Kind.FROZEN, Kind.CLASS, Kind.MODULE)


def _inner_first(groups: list[list[Change]]) -> Iterator[list[Change]]:
    """A value that is only a part of the others goes alone, so that they link to it, and can change without it."""
    for group in groups:
        snapshots = [each.record.snapshot for each in group]
        addresses = {each.address for each in snapshots}
        inner = {
            each.address for each in snapshots if len(addresses & each.parts) == 1 and not each.functions
        }
        inner &= {part for each in snapshots for part in (addresses & each.parts) - {each.address}}
        for is_inner in True, False:
            if members := [each for each in group if (each.record.snapshot.address in inner) == is_inner]:
                yield from _groups(members)


def _groups(changes: list[Change]) -> list[list[Change]]:
    """Those that share a part or a function go together. What is not plain is first, as it may restart the pool."""
    groups: list[tuple[set[int], list[Change]]] = []
    seen: set[int] = set()
    for change in changes:
        parts, members = change.record.snapshot.parts | change.record.snapshot.functions, [change]
        if not seen.isdisjoint(parts):
            met = [each for each in groups if not parts.isdisjoint(each[0])]
            groups = [each for each in groups if parts.isdisjoint(each[0])]
            parts = parts.union(*(each[0] for each in met))
            members = [member for each in met for member in each[1]] + members
        seen |= parts
        groups.append((parts, members))
    return sorted(
        (each[1] for each in groups), key=lambda group: all(each.record.snapshot.is_plain for each in group)
    )
