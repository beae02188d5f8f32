"""Brings what some names reach up to date: finds the variables that have changed, and sees to it that workers follow.

reach and look ─▶ ask the template ─▶ compare ─▶ plain: copies (`copies.py`)
                                                 anything else, or too much: new workers, if that is harmless
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any

from ..._codec import modules, naming
from ..._tuples import NamedTuple
from ..attributes import package_of
from ..forking.threads import users_threads
from ..looking.kinds import Kind, anatomy_of
from ..looking.look import AFFORDABLE, ATOM_TYPES, SMALL, UNLIMITED, Size
from ..looking.names import ANY_MODULE, Name, Path
from ..reaching.reach import GUESSED, POSSIBLE, Reach
from ..reaching.variables import Variable, is_librarys, label_of
from .copies import Copier, Incomplete
from .ledger import Ledger, Sent, Start, VariableRecord, serials
from .parcel import Change
from .snapshot import Snapshot, ValueState

GIVEN = "!"
"""In place of a module, before the path of a function that a pool which does not follow has been given."""

_MOST_VARIABLES = 2000
_MOST_GUESSED_EDITS = 3
_TOO_COSTLY = "it is large and keeps changing, so it is sent only to jobs whose code spells out its name"


class Outdated(Exception):
    """The workers should be replaced, and can be. Its argument is the label of the variable that calls for it."""


class Request(NamedTuple):
    names: frozenset[Name]
    possible: frozenset[Name]
    """The names that any job may reach, such as the initializer's."""
    obstacle: Callable[[], str | None]
    """Why the pool cannot restart now, as a clause."""
    known: Mapping[Variable, VariableRecord] = {}
    """What an earlier scope of the same map has fixed."""
    as_forked: bool = False
    """Whether jobs are to see the program as it was when the workers started."""
    just_forked: bool = False
    """Whether the program is also as it was then, so that a look now is as good as asking the template."""


class Update(Reach):
    """One pass. `bring_up_to_date` makes as many as it takes."""

    def __init__(self, ledger: Ledger, request: Request, taken: dict[Variable, Snapshot]) -> None:
        """`taken` has the snapshots that are new since the first pass, so that no pass repeats a look."""
        super().__init__()
        self.ledger, self.request = ledger, request
        self.records: dict[Variable, VariableRecord] = {}
        self.values: dict[Variable, Any] = {}
        self.unwatched: set[Variable] = set()
        """The variables whose earlier records stand, whatever their values are now."""
        self.is_partial = False
        """Whether there were too many variables to reach them all."""
        self._snapshots: dict[Variable, Snapshot] = {}
        self._taken = taken
        self._count = self._weight = self._nbytes = 0
        self._given = {name[1:3] for name in request.names if type(name) is tuple and name[0] == GIVEN}
        self._unlimited = False

    def run(self) -> None:
        """Raises `Outdated`, or `Incomplete` once the ledger knows what the next pass has to do otherwise."""
        self.follow(self.request.names)
        self.follow(self.request.possible, POSSIBLE)
        self._learn_starts()
        copier = Copier(self.ledger, self.values, self._ask_for_restart)
        for variable in sorted(self._snapshots, key=len):  # An instance comes before its attributes.
            if len(variable) == 2:
                self._compare(variable, 0, copier)
            elif instance := copier.records.get(variable[:-1]) or self.records.get(variable[:-1]):
                self._compare(variable, instance.serial, copier)
        copier.finish()
        self.records |= copier.records
        if any(each.sent and not each.sent.names <= self.names for each in self.records.values()):
            raise Incomplete

    # The walk.

    def wants(self, path: Path) -> bool:
        if path[0] == "sys":  # Some of its variables are settings, and the others belong to each process.
            return False
        if not (self.ledger.follows or self._is_needed(path)):
            return False
        if isinstance(path[0], type) and not (self.ledger.existed(path) or self.ledger.route_of(path)[0][0]):
            return False
        if max(self._count, len(self.grades)) > _MOST_VARIABLES and path not in self.grades:
            self.is_partial = self.is_partial or not self._lift_limit(
                "the many variables that jobs can reach"
            )
            return not self.is_partial or not self.ledger.is_inherited(path)
        return True

    def _is_needed(self, path: Path) -> bool:
        """Whether even a pool that does not follow has to send it."""
        return self.ledger.is_lacking(path) or path[:2] in self._given or self.ledger.lacks_submodule(path)

    def members(self, holder: Path) -> Iterable[str]:
        self._count += len(members := list(self.ledger.members_of(holder)))
        return members

    def opens(self, variable: Variable, value: object) -> bool:
        # An opened instance is sent as a blank one, which would bypass its hooks. An inherited one is not sent.
        can_be_blank = anatomy_of(type(value)).plain or self.ledger.is_inherited(variable)
        return can_be_blank and self.ledger.unopened.get(variable) != id(value)

    def visit(self, variable: Variable, value: object, *, opened: bool) -> Iterable[Name]:
        self.values[variable] = value
        old = self.ledger.records.get(variable)
        if standing := self.request.known.get(variable) or (old and self._standing(variable, value, old)):
            self.records[variable] = standing
            self.unwatched.add(variable)
            return standing.names
        shallow = (
            opened or naming.name_of_module(value) is not None or self._is_librarys_data(variable, value)
        )
        if old and old.snapshot.is_shallow == shallow and old.snapshot.holds(value):
            snapshot = old.snapshot
        else:
            edits = old.snapshot.edits + 1 if old and old.snapshot.address == id(value) else 0
            snapshot, old = self._take_snapshot(variable, value, edits, shallow=shallow), None
        self._snapshots[variable] = snapshot
        self._weight, self._nbytes = self._weight + snapshot.weight, self._nbytes + snapshot.nbytes
        if self.grades[variable] == GUESSED and ANY_MODULE in self.names:
            return snapshot.named  # All modules are reached, so its code need not be read.
        if shallow or old:
            return old.names if old and not shallow else ()
        is_lacking = variable[0] == "__main__" and not self.ledger.template
        return snapshot.names | _globals_among(snapshot.parts) if is_lacking else snapshot.names

    def _standing(self, variable: Variable, value: object, old: VariableRecord) -> VariableRecord | None:
        """The record of a variable that is not looked at again."""
        ledger, seen = self.ledger, old.snapshot
        if not (ledger.follows or ledger.template or variable[:2] in self._given):
            return old if ledger.keeps_first_copy(variable) else None
        # To send a growing list of results anew with each job would take quadratic time.
        keeps_changing = seen.is_large and seen.edits >= _MOST_GUESSED_EDITS and seen.address == id(value)
        if keeps_changing and self.grades[variable] == GUESSED:
            return old._replace(sent=ledger.failure(variable, _TOO_COSTLY))
        return None

    def _take_snapshot(self, variable: Variable, value: object, edits: int, *, shallow: bool) -> Snapshot:
        snapshot = self._taken.get(variable)
        if not (snapshot and snapshot.address == id(value) and snapshot.is_shallow == shallow):
            snapshot = Snapshot(variable, value, None if shallow else self._limit(), self.ledger.pacer, edits)
        if snapshot.state.digest is None and self._lift_limit(label_of(variable), variable):
            snapshot = Snapshot(variable, value, UNLIMITED, self.ledger.pacer, edits)
        self._taken[variable] = snapshot
        return snapshot

    def _is_librarys_data(self, variable: Variable, value: object) -> bool:
        """Whether it is a library's own data, of which only the identity counts."""
        return is_librarys(variable) and variable not in self.ledger.unopened and not _may_be_users(value)

    def _limit(self) -> Size:
        if self._unlimited:
            return UNLIMITED
        left = AFFORDABLE.weight - self._weight, AFFORDABLE.nbytes - self._nbytes
        return Size(max(left[0], SMALL.weight), max(left[1], SMALL.nbytes))

    def _lift_limit(self, label: str, variable: Variable | None = None) -> bool:
        """There is too much to look through. Raises `Outdated`, or returns whether to look through all of it."""
        if self.request.as_forked and (variable is None or self.ledger.is_inherited(variable)):
            return False
        if not self._unlimited:
            self._ask_for_restart(label)
        self._unlimited = True
        return True

    def _ask_for_restart(self, label: str) -> str | None:
        """Raises `Outdated`, or returns why the pool cannot restart. `None` is for one that never does by itself."""
        if not (self.ledger.follows and self.ledger.template):
            return None
        if why := self.request.obstacle():
            return why
        raise Outdated(label)

    # Comparing.

    def _learn_starts(self) -> None:
        """Find out what the workers started with, for the variables and holders that are reached for the first time."""
        ledger, request = self.ledger, self.request
        unknown = {
            variable: snapshot
            for variable, snapshot in self._snapshots.items()
            if snapshot.state.digest is not None and not ledger.known_start(variable, snapshot, 0)
        }
        holders = [each for each in self.listed if each not in ledger.members]
        inherited = [each for each in holders if ledger.is_inherited(each)]
        if request.just_forked:
            for variable, snapshot in unknown.items():
                ledger.take_as_start(variable, snapshot, 0)
        elif request.as_forked:  # What they hold now does not matter.
            holders = [each for each in holders if not ledger.is_inherited(each)]
        elif unknown or inherited:
            self._ask_template(unknown, inherited)
        for holder in holders:
            ledger.members.setdefault(holder, set())
        # A member that has been deleted since the start is reached too.
        members = [(*holder, name) for holder in holders for name in ledger.members_of(holder)]
        if not self.names.issuperset(members):
            raise Incomplete

    def _ask_template(self, snapshots: dict[Variable, Snapshot], holders: list[Path]) -> None:
        began = perf_counter()
        self.ledger.ask(snapshots, holders, patience=5 + 1e-5 * self._weight + 1e-8 * self._nbytes)
        costliest = max(snapshots, key=lambda each: snapshots[each].weight, default=None)
        self.ledger.pacer.charge(
            label_of(costliest) if costliest else "new functions", perf_counter() - began
        )

    def _compare(self, variable: Variable, holder: int, copier: Copier) -> None:
        """Hand the copier either a record or a change. `holder` is as in `VariableRecord`."""
        ledger, snapshot, value = self.ledger, self._snapshots[variable], self.values[variable]
        old = ledger.records.get(variable)
        old = old if old and old.holder == holder else None
        if old and old.snapshot is snapshot:
            return copier.keep(variable, old)
        start = self._start_of(variable, holder, is_new=old is None)
        if start is None:
            record = VariableRecord(snapshot, self._refusal(variable), holder, 0)
            if self.request.just_forked or snapshot.state.digest is None:
                ledger.records[variable] = record
            return copier.keep(variable, record)
        before = old.snapshot.state if old and old.snapshot.state.digest is not None else start.state
        record = VariableRecord(
            snapshot, None, holder, self._clears(variable, before, old.clears if old else 0)
        )
        if old and old.sent and Start(before, old.snapshot.watched).matches(snapshot):
            record = record._replace(sent=old.sent)
        elif start.matches(snapshot) and not self._has_new_class(variable):
            record = record._replace(sent=self._refusal(variable))
        else:
            return copier.add(Change(variable, value, record, old, start))
        ledger.records[variable] = record
        copier.keep(variable, record)

    def _start_of(self, variable: Variable, holder: int, *, is_new: bool) -> Start | None:
        """`None` if the workers' own value serves without a comparison."""
        ledger, snapshot, value = self.ledger, self._snapshots[variable], self.values[variable]
        start = ledger.known_start(variable, snapshot, holder)
        if start is None or (self.request.as_forked and not holder and ledger.is_inherited(variable)):
            return None
        if is_librarys(variable) and start.state.is_empty and not _may_be_users(value):
            return ledger.take_as_start(variable, snapshot, holder)  # The library sets it in workers too.
        if start.state.digest is None and is_new:
            return ledger.expect_import(variable, value, snapshot, holder)
        return start

    def _has_new_class(self, variable: Variable) -> bool:
        """A class that is new since the fork may have the address of an older one, which fools a digest."""
        classes = (each for each in self._snapshots[variable].named if isinstance(each, type))
        return self.ledger.is_inherited(variable) and not all(map(self.ledger.codec.is_inherited, classes))

    def _refusal(self, variable: Variable) -> Sent | None:
        """The failure to send in place of an inherited value that would hang or do harm. It may only warn."""
        snapshot = self._snapshots[variable]
        if snapshot.caution:
            self.ledger.warn(label_of(variable), f"{label_of(variable)} holds {snapshot.caution}")
        return self.ledger.failure(variable, snapshot.refusal) if snapshot.refusal else None

    def _clears(self, variable: Variable, state: ValueState, clears: int) -> int:
        """The record's new `clears`. A new entry in a cache matters only if it can be edited, as it may have been."""
        before, now = state.entries, self._snapshots[variable].state.entries
        if editable := [key for key, entry in now.items() if entry[0] and before.get(key) != entry]:
            label = f"a result that is cached in {label_of(variable)}"
            why = self._ask_for_restart(label)
            if self.ledger.follows and any(key in before for key in editable):
                excuse = f"The pool could not restart, because {why}. " if why else ""
                self.ledger.warn(
                    "caches", f"jobs do not see the caller's edits of {label}. {excuse}Call pool.restart()"
                )
        return next(serials) if any(now.get(key) != entry for key, entry in before.items()) else clears


def bring_up_to_date(ledger: Ledger, request: Request) -> Update:
    """Raises `Outdated`."""
    taken: dict[Variable, Snapshot] = {}
    while True:
        try:
            (update := Update(ledger, request, taken)).run()
            break
        except Incomplete:
            # The next pass follows what the copies need, even if another thread has edited their values since.
            sent = (each.sent.names for each in update.records.values() if each.sent)
            request = request._replace(possible=request.possible.union(*sent))
    for variable in taken.keys() & update.values.keys() if taken and users_threads() else ():
        taken[variable].spoil_if_edited(update.values[variable])
    return update


def _globals_among(parts: set[int]) -> frozenset[Name]:
    """The script's globals that are parts of a value. A fresh worker gets them together with that value, since a
    copy that came later would replace what the worker has stored in them.
    """
    variables = list(naming.script_globals().items()) if len(parts) > 1 else ()
    return frozenset(("__main__", name) for name, value in variables if id(value) in parts)


def _may_be_users(value: object) -> bool:
    """Whether the value of a library's variable may be a setting, a patch, or a module that the user has imported."""
    if naming.name_of_module(value):
        return True
    if type(value) is types.FunctionType:
        return modules.is_users(value.__globals__.get("__name__", ""))
    is_instance = anatomy_of(type(value)).kind is not Kind.CLASS
    return id(type(value)) in ATOM_TYPES or (is_instance and package_of(type(value)) in ("", "unittest"))
