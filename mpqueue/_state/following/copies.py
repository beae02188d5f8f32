"""Decides which of the changed variables go in one copy, and what to do where a copy would not be right."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._codec.caller import CallerCodec
from ..._codec.exceptions import describe
from ..attributes import MISSING
from ..looking.kinds import Kind, kind_of, reader_of
from ..looking.look import ATOM_TYPES
from ..reaching.variables import Variable, is_librarys
from ..wire import Warn
from .ledger import UNKNOWN, Ledger, Record, Sent, Start
from .parcel import Change, Parcel
from .snapshot import Snapshot

_DIFFERS = (
    "{} has changed, and jobs get a copy that may differ from it, since it {}. The pool could not restart instead, "
    "because {}. Call pool.restart() after such a change"
)


class Incomplete(Exception):
    """The walk has to be made again."""


class Copier:
    def __init__(
        self,
        codec: CallerCodec,
        ledger: Ledger,
        values: dict[Variable, Any],
        excuse: Callable[[str], str | None],
        warn: Warn,
    ) -> None:
        """`excuse` is called where new workers would be better than a copy. It raises, or says why there are none."""
        self.records: dict[Variable, Record] = {}
        """Of the variables that need no new copy, or have got one."""
        self._codec, self._ledger, self._excuse, self._warn = codec, ledger, excuse, warn
        self._values = values
        self._changes: list[Change] = []

    def add(self, change: Change) -> None:
        """An opened instance is copied at once, since its attributes depend on that."""
        if not change.record.snapshot.is_shallow:
            self._changes.append(change)
        elif kind_of(type(change.value)) is Kind.MODULE:
            self._send(self._parcel([change]))
        elif is_librarys(change.variable) or not reader_of(type(change.value)).plain:
            self._look_at_whole(change.variable)
        else:
            self._send(self._parcel([change]))

    def finish(self) -> None:
        changes = self._changes
        while self._withdraw_dependants() or self._withdraw_outdated():
            changes.sort(
                key=lambda each: each.record.snapshot.is_plain
            )  # If one calls for new workers, that is all.
            group = [changes.pop(0)]
            for member in group:
                group += (
                    joining := [
                        each for each in changes if _meet(each.record.snapshot, member.record.snapshot)
                    ]
                )
                changes[:] = [each for each in changes if not any(each is other for other in joining)]
            while sharing := self._sharing(parcel := self._parcel(group)):
                group = group + [self._withdraw(each) for each in sharing]
            self._send(parcel)

    def _parcel(self, changes: list[Change]) -> Parcel:
        can_link = not all(id(type(each.value)) in ATOM_TYPES for each in changes)
        linkable = {
            record.snapshot.address: variable
            for variable, record in (self.records.items() if can_link else ())
            if _has_identity(self._values[variable]) and not (record.sent and record.sent.has_failed)
        }
        return Parcel(self._codec, self._ledger, changes, linkable)

    def _sharing(self, parcel: Parcel) -> list[Variable]:
        records = self.records.items() if parcel.parts else ()
        return [
            each
            for each, its in records
            if not (its.snapshot.is_shallow or parcel.parts.isdisjoint(its.snapshot.parts))
        ]

    def _withdraw_dependants(self) -> bool:
        """The copies that link to a changed variable, so that no new copy links to them in turn."""
        for change in self._changes:
            linking = [
                each for each, its in self.records.items() if its.sent and change.variable in its.sent.links
            ]
            self._changes += map(self._withdraw, linking)
        return bool(self._changes)

    def _withdraw_outdated(self) -> bool:
        """A copy is outdated if a variable that it links to has changed or gone, or if it doubles another's part."""
        records = dict(self.records)
        twins = [
            (each.sent, parts) for each in records.values() if (parts := (each.sent or each.snapshot).parts)
        ]
        for variable, record in records.items():
            if (sent := record.sent) is None:
                continue
            shares = sent.parts and any(
                other is not sent and not sent.parts.isdisjoint(its) for other, its in twins
            )
            if shares or any(
                each not in records or records[each].serial != then for each, then in sent.links.items()
            ):
                self._changes.append(self._withdraw(variable))
        return self._withdraw_dependants()

    def _withdraw(self, variable: Variable) -> Change:
        if (record := self.records.pop(variable)).snapshot.is_shallow:  # Its attributes have been compared.
            self._look_at_whole(variable)
        start = self._ledger.known_start(variable, record.snapshot, record.holder) or Start(UNKNOWN, {})
        return Change(variable, self._values[variable], record, record, start)

    def _look_at_whole(self, variable: Variable) -> None:
        self._ledger.unopened[variable] = id(self._values[variable])
        raise Incomplete

    def _send(self, parcel: Parcel, *, alone: bool = False) -> None:
        refusals = [] if parcel.is_offer else [each.record.snapshot.refusal for each in parcel.changes]
        refusal, flaw = next(filter(None, refusals), None), parcel.flaw()
        why = self._excuse(parcel.label) if flaw and not refusal else None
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
            self._warn(parcel.label, warning)
        if sent and alone:  # It shares a part with a value that cannot be sent.
            sent = sent._replace(parts=frozenset())
        for variable, _, record, *_ in parcel.changes:
            self.records[variable] = self._ledger.records[variable] = record._replace(sent=sent)

    def _do_without(self, parcel: Parcel, error: str) -> Sent | None:
        """For a value that cannot be pickled. If it was only edited, workers keep what they have."""
        [(variable, _, record, earlier, start)] = parcel.changes
        if record.snapshot.refusal and not parcel.is_offer:
            return self._ledger.failure(variable, error)
        excuse = (
            f", and the pool could not restart, because {why}" if (why := self._excuse(parcel.label)) else ""
        )
        warning = (
            f"jobs do not see the caller's edits of {parcel.label}, which cannot be pickled ({error}){excuse}"
        )
        if parcel.is_offer:
            return self._ledger.failure(variable, error, parcel.offer(warning), may_be_made=True)
        before, kept = (earlier.snapshot.state, earlier.sent) if earlier else (start.state, None)
        if before.address == record.snapshot.address and not (kept and kept.has_failed):
            self._warn(f"edit of {parcel.label}", warning)
            return kept and kept._replace(parts=frozenset(), links={})
        reason = self._codec.why_fresh or "it was set after the pool started"
        error = f"{error}. Workers have not inherited it, because {reason}{excuse}"
        return self._ledger.failure(variable, error, may_be_made=before.is_empty)


def _has_identity(value: Any) -> bool:
    if id(type(value)) in ATOM_TYPES or value is MISSING:
        return False
    return kind_of(type(value)) not in (Kind.CONSTANT, Kind.FROZEN, Kind.CLASS, Kind.MODULE)


def _meet(one: Snapshot, other: Snapshot) -> bool:
    return not (one.parts.isdisjoint(other.parts) and one.functions.isdisjoint(other.functions))
