"""What is remembered of a look at a variable. It keeps alive only parts whose end the program cannot notice."""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from itertools import starmap
from time import perf_counter
from typing import Any

from ..._codec.lazy_imports import is_lazy
from ..._tuples import NamedTuple
from ..attributes import MISSING
from ..forking import files
from ..libraries.objects import describe_handle
from ..libraries.threaded import needs_callers_thread
from ..looking.kinds import Kind, kind_of
from ..looking.look import AFFORDABLE, SMALL, UNLIMITED, Look, Size, Watched, are_alive, watch
from ..looking.names import Name, names_in
from ..looking.probe import Check, check_of, is_stateless
from ..reaching.variables import Variable, label_of, value_of
from .pacing import Paced, Pacer

Mark = tuple[int, int, str]
"""Tells one handle from all others, in this process and its forks."""

_ARCHIVE = "a compressed file or archive that is open for writing, which a job's writes would corrupt"
_SHARED_POSITION = (
    "a file that is open for both reading and writing, so all workers share one position in it. "
    "Open the file in the job or the initializer"
)


class ValueState(NamedTuple):
    """What a value was, in a form that the template can send too."""

    digest: bytes | None
    """`None` if it is not known."""
    entries: dict[int, tuple[bool, bytes]]
    handles: dict[Mark, Any]
    """Each with its place, by which a worker finds its own."""
    address: int
    is_empty: bool
    """Whether there was no value, `None`, or a lazy import."""


def state_of(value: object, look: Look | None) -> ValueState:
    """With no `look`, only the value's identity counts."""
    is_empty = value is MISSING or value is None or is_lazy(value)
    if look is None:
        return ValueState(b"%d %d" % (id(value), id(type(value))), {}, {}, id(value), is_empty)
    handles = {mark_of(handle): id(handle) for handle in look.handles}
    return ValueState(look.digest if look.is_complete else None, look.entries, handles, id(value), is_empty)


def mark_of(handle: object) -> Mark:
    return id(handle), id(type(handle)), describe_handle(handle)


def places(handles: Iterable[Any], *, by_address: bool) -> Iterator[tuple[Any, Any]]:
    """Each handle with its *place*, by which a worker finds its own: the address, or else the class and a count."""
    counts: collections.Counter[str] = collections.Counter()
    for handle in handles:
        counts[name := type(handle).__qualname__] += 1
        yield handle, id(handle) if by_address else (name, counts[name])


class Snapshot:
    def __init__(
        self, variable: Variable, value: object, limit: Size | None, pacer: Pacer, edits: int = 0
    ) -> None:
        """With no `limit`, the value is not looked into: it is opened, or a module, or a library's own."""
        began = perf_counter()
        look = Look(value if limit else None, limit or UNLIMITED)
        self.address, self.is_shallow, self.edits = id(value), limit is None, edits
        self.state = state_of(value, limit and look)
        self.weight, self.nbytes = look.weight, look.nbytes
        self.is_plain = look.impure is None and not look.handles
        self.has_generators, self.has_caches = bool(look.generators), bool(look.caches)
        self.parts = look.parts | {id(each) for each in look.handles if type(each) is object}
        """The addresses of what it may have in common with another variable."""
        self.functions = {*map(id, look.functions)}
        self.named, self.code = look.named(), look.code()
        self.watched = look.watched() if limit else watch([value])
        self.refusal, self.caution = _troubles(value, look.handles)
        self.is_large = not look.fits(SMALL)
        self.check: Check | None = None
        """`None` if the value's address says it all."""
        self.paced: Paced | None = None
        if limit is None:
            self._note_holder(value)
        elif self.is_large:
            self.paced = self._paced(variable, look, pacer, cost := perf_counter() - began)
            self.check = self.paced.holds
            pacer.charge(self.paced.label, cost)
        elif is_stateless(value):
            self._kept = value  # so that no other can have its address
        else:
            self.check = check_of(value)

    def _note_holder(self, value: Any) -> None:
        kind = kind_of(type(value))
        if kind is Kind.INSTANCE:
            self.parts.add(id(value))
        if kind is Kind.INSTANCE or kind is Kind.CLASS:
            self.named |= {value if kind is Kind.CLASS else type(value)}
        self.check = functools.partial(_is_same, type(value), self.watched.get(id(value)))

    def _paced(self, variable: Variable, look: Look, pacer: Pacer, cost: float) -> Paced:
        fetch = functools.partial(_fetch, variable, self.address)
        if not look.fits(AFFORDABLE):
            return Paced(pacer, None, fetch, label_of(variable), math.inf)
        again = functools.partial(_looks_the_same, self.state, self.watched)
        return Paced(pacer, again, fetch, label_of(variable), cost)

    @functools.cached_property
    def names(self) -> frozenset[Name]:
        """All that the user's code in the value can reach directly."""
        return self.named.union(*starmap(names_in, self.code))

    def holds(self, value: object) -> bool:
        return id(value) == self.address and (self.check is None or self.check(value))

    def spoil_if_edited(self, value: object) -> None:
        """If another thread has edited the value since the look, its copy may be of a state that was never seen."""
        can_change = not self.is_shallow and self.check
        if can_change and self.state.digest and Look(value).digest != self.state.digest:
            self.state, self.check = self.state._replace(digest=b""), lambda _: False


def _is_same(cls: type, watched: weakref.ref[Any] | None, value: object) -> bool:
    return type(value) is cls and (watched is None or watched() is value)


def _looks_the_same(state: ValueState, watched: Watched, value: object) -> bool:
    look = Look(value, AFFORDABLE)
    return look.is_complete and (look.digest, look.entries) == state[:2] and are_alive(watched)


def _fetch(variable: Variable, address: int) -> Any:
    return value if id(value := value_of(variable)) == address else None


def _troubles(value: object, handles: list[Any]) -> tuple[str | None, str | None]:
    """Why a worker's inherited copy of the value would hang or do harm; and what it holds that is worth a warning."""
    caution = None
    for handle in handles:
        if what := needs_callers_thread(handle):
            return f"it is or holds {what}, which works only in the caller's process", None
        if files.writes_archive(handle):
            if handle is value:
                return f"it is {_ARCHIVE}", None
            caution = f"{_ARCHIVE}. Return the data, and write it in the caller"
        elif files.shares_position(handle):
            caution = caution or _SHARED_POSITION
    return None, caution
