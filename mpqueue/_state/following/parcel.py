"""One copy: the values of some variables in one pickle, and whether that is sure to equal them.

Two kinds of part are not copied but *linked*, so that a worker puts its own in their place: the value of another
variable, and a handle that workers have had from their start.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping
from typing import Any

from ..._tuples import NamedTuple
from ..attributes import MISSING
from ..libraries.objects import joins_processes, owner_of_memory
from ..looking.kinds import Kind, anatomy_of, kind_of
from ..looking.look import Look
from ..reaching.variables import Variable, is_librarys, label_of, namespace_of
from ..wire import ABSENT, OWN_HANDLE, VARIABLE, Copy, Offer
from . import pickling
from .ledger import Ledger, Sent, Start, VariableRecord, serials
from .snapshot import mark_of

_MOST_LABELS = 3


class Change(NamedTuple):
    """A variable that needs a new copy."""

    variable: Variable
    value: Any
    record: VariableRecord
    earlier: VariableRecord | None
    start: Start

    @property
    def is_blank(self) -> bool:
        """Whether it is an opened instance, whose attributes travel by themselves."""
        return self.record.snapshot.is_shallow and kind_of(type(self.value)) is Kind.INSTANCE

    @property
    def is_unchanged(self) -> bool:
        """Whether it is copied only for the sake of another variable."""
        return self.earlier is not None and self.earlier.snapshot is self.record.snapshot

    @property
    def may_be_imported(self) -> bool:
        """Whether a worker's own import may make an equal value. That can only be the first that the caller saw."""
        sent = self.earlier and self.earlier.sent
        was_offered = bool(self.is_unchanged and sent and sent.copy.offer)
        return self.start.state.digest is None and (self.earlier is None or was_offered)


class Parcel:
    def __init__(self, ledger: Ledger, changes: list[Change], linkable: Mapping[int, Variable]) -> None:
        """`linkable` has the variables that workers have already, by the addresses of their values."""
        self.changes, self.label = changes, _label_of(changes)
        self._ledger = ledger
        self._values = [each.value for each in changes]
        self._is_blank = changes[0].is_blank and id(self._values[0]) not in linkable
        seen = () if self._is_blank else tuple(self._values)
        self._look = look = Look(seen, hashing=False, links=dict.fromkeys(linkable, 0))
        self.parts = {id(self._values[0])} if self._is_blank else look.parts
        self.linked = {address: linkable[address] for address in sorted(look.linked)}
        self._links: dict[int, Any] = {
            address: (VARIABLE, ledger.route_of(each)[0]) for address, each in self.linked.items()
        }
        may_be_imported = all(each.may_be_imported for each in changes)
        self.is_offer = may_be_imported and not any(map(joins_processes, look.handles))
        """Whether workers may have made equal values themselves, in which case they keep those."""
        # In an offer even a linked handle counts, since it is only a guess that a worker has made such a one.
        self._copied_handles = [
            type(handle) for handle in look.handles if not self._link(handle) or self.is_offer
        ]

    def _link(self, handle: object) -> bool:
        """Link the handle if it can be. Returns whether it needs no copy."""
        if issubclass(type(handle), concurrent.futures.Future):
            self._links[id(handle)] = ABSENT, "a future, which works only in the caller's process"
        elif pickling.is_sent_by_reference(handle, self._ledger.codec):
            return True
        elif not anatomy_of(type(handle)).is_users:
            mark = mark_of(handle)
            for variable, _, _, _, (state, watched) in self.changes:
                if mark in state.handles and (id(handle) not in watched or watched[id(handle)]() is handle):
                    self._links[id(handle)] = (
                        OWN_HANDLE,
                        self._ledger.route_of(variable)[0],
                        state.handles[mark],
                    )
        return id(handle) in self._links

    def flaw(self) -> str | None:
        """Why the copy may differ from the values, to follow "it"; `None` if they are plain."""
        if cls := self._look.impure or next(iter(self._copied_handles), None):
            return f"is or holds an object of class {cls.__qualname__!r}"
        # The copy would replace what workers have made of the other variable, or part an array from its view.
        replaces = any(each.is_unchanged and each.earlier and not each.earlier.sent for each in self.changes)
        has_views = len({id(owner_of_memory(each)) for each in self._values}) < len({*map(id, self._values)})
        if replaces or has_views:
            return "shares a part with another variable"
        # A library's function goes by its name, which in a worker may lead to a patch that has ended since.
        goes_by_name = any(is_librarys(each.variable) and callable(each.value) for each in self.changes)
        return "belongs to a library" if goes_by_name and not self._look.functions else None

    def offer(self, warning: str) -> tuple[Any, ...] | None:
        if not self.is_offer:
            return None
        digest = digest_of_offer(self._values, [*self.linked], is_blank=self._is_blank)
        routes = tuple(self._links[address][1] for address in self.linked)
        attributes = tuple(namespace_of(self._values[0])) if self._is_blank else None
        return tuple(Offer(digest, routes, attributes, type(self._values[0]).__qualname__, warning))

    def pack(self, records: Mapping[Variable, VariableRecord], warning: str) -> Sent:
        """`records` has those of the linked variables. Raises what pickling raises."""
        values = [pickling.Blank(type(self._values[0]))] if self._is_blank else self._values
        packed = pickling.pack(
            self._ledger.codec,
            {at: each for at, each in enumerate(values) if each is not MISSING},
            self._links,
        )
        self._ledger.packed_bytes += packed.size
        variables = tuple(each.variable for each in self.changes)
        routes, pins = zip(*map(self._ledger.route_of, (*variables, *self.linked.values())), strict=True)
        has_generators = bool(self._look.generators)
        copy = Copy(
            next(serials),
            self.label,
            routes[: len(variables)],
            packed.packet,
            self.offer(warning),
            has_generators,
        )
        links = {each: records[each].serial for each in self.linked.values()}
        names = frozenset(each for each in packed.names if not isinstance(each, type)).union(links)
        return Sent(copy, variables, (packed.pins, pins), frozenset(self.parts), links, names)


def _label_of(changes: list[Change]) -> str:
    labels = [label_of(each.variable) for each in changes[:_MOST_LABELS]]
    return " and ".join(labels + [f"{len(changes) - len(labels)} more"] * (len(changes) > len(labels)))


def digest_of_offer(values: list[Any], linked: list[int], *, is_blank: bool) -> bytes:
    """`linked` has the addresses of the values of other variables."""
    seen = (type(values[0]),) if is_blank else tuple(values)
    return Look(seen, by_address=False, links={address: place for place, address in enumerate(linked)}).digest
