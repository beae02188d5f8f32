"""The caller's objects that jobs have reached, and the version of each that workers know.

An object that a worker has by fork is not sent until it is edited. One that a worker makes itself, by importing the
user's module, is sent with a digest, and the worker keeps its own if that is equal.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import socket
import weakref
from time import perf_counter
from typing import Any

from .._codec.caller import CallerCodec
from .._codec.catalog import hold
from .._codec.exceptions import describe
from . import baseline, copying
from .digest import digester_for
from .files import shares_position, writes_archive
from .kinds import Kind, joins_processes, kind_of
from .names import Name
from .owners import Owners, Variable, label_of
from .pacing import Paced, Pacer
from .snapshot import Snapshot
from .threads import needs_callers_thread
from .wire import Origin, Version, Warn, unsent

_INLINE = 256
_WORTH_ASKING = 256 << 10  # to ask the template costs a fork, which is about what sending this much does
_SHARED_POSITION = (
    "{} holds a file that is open for both reading and writing, so all workers share one position in it. "
    "Open the file in the job or the initializer"
)
_ARCHIVE = "a compressed file or archive that is open for writing, which a job's writes would corrupt"


class Watch:
    """An object, what it held when it was last looked at, and how workers get that."""

    def __init__(self, value: Any, label: str, origin: Origin | None, edits: int) -> None:
        start = perf_counter()
        self.value, self.label, self.origin, self.edits = value, label, origin, edits
        self.snapshot = Snapshot(value)
        cost = perf_counter() - start
        self.paced = (
            None if self.snapshot.is_small else Paced(self.snapshot.holds, label, cost, edited=edits > 0)
        )
        self.names: frozenset[Name] = frozenset(self.snapshot.names)
        self.version: tuple[Any, ...] = ()
        self.pins: list[Any] = []
        self.linked: list[Watch] = []
        """Its parts that are globals too. Each stays one object in a worker, and has versions of its own."""
        self.loans: dict[int, tuple[Any, Any, bytes | None]] = {}
        """The handles that a copy borrows from the worker's own object: each with its place there, and its digest."""


class Versions:
    def __init__(self, codec: CallerCodec, pacer: Pacer, warn: Warn, owners: Owners) -> None:
        self.before_fork = False
        self.template: socket.socket | None = None
        """To ask a forked template, see `baseline.py`."""
        self.packed_bytes = 0
        self._codec, self._pacer, self._warn = codec, pacer, warn
        self._owners = owners
        self._watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()
        self._tokens = itertools.count(1)
        self._packing: list[int] = []

    def known(self, value: Any) -> Watch | None:
        return self._watches.get(id(value))

    @property
    def busy(self) -> bool:
        return bool(self._packing)

    def is_packing(self, value: Any) -> bool:
        return id(value) in self._packing

    def current(self, value: Any, variable: Variable, *, force: bool = False) -> Watch:
        """`variable` is one that has the value. `force` looks even at a large one that is not due."""
        old = self._watches.get(id(value))
        if old and (old.snapshot.holds() if force or not old.paced else self._pacer.holds(old.paced)):
            return old
        depth = len(self._packing)
        try:
            self._packing.append(id(value))
            watch = self._edited(old) if old else self._first(value, variable)
        finally:
            del self._packing[depth:]
        watch.snapshot.members = {}
        if watch.paced:
            self._pacer.adopt(watch.paced)
        if old and old.paced:
            old.paced.stale = True
        self._watches[id(value)] = watch
        return watch

    def _first(self, value: Any, variable: Variable) -> Watch:
        inherited, label = self._codec.inherited, label_of(variable)
        forked = self.before_fork or (id(value) in inherited and inherited[id(value)]() is value)
        watch = self._link(
            Watch(value, label, id(value) if forked else self._owners.origin_of(value, variable), 0)
        )
        snapshot = watch.snapshot
        if self.before_fork:
            classes = (name for name in snapshot.names if isinstance(name, type))
            inherited.update({id(each): hold(each) for each in (value, *classes)})
        if forked and (refusal := f"it is {_ARCHIVE}" if writes_archive(value) else _refusal(snapshot)):
            watch.origin = None
            return self._stamp(watch, None, refusal)
        if forked and any(map(writes_archive, snapshot.handles)):
            self._warn(label, f"{label} holds {_ARCHIVE}. Return the data, and write it in the caller")
        if forked and any(map(shares_position, snapshot.handles)):
            self._warn(label, _SHARED_POSITION.format(label))
        if not forked and any(map(joins_processes, snapshot.handles)):
            watch.origin = None
        if watch.origin is None:
            return self._stamp(watch, None, self._pack(watch))
        loans = {
            id(handle): (handle, place, snapshot.sealed.get(id(handle)))
            for handle, place in copying.places(snapshot.handles, by_address=forked)
            if not copying.is_sent_by_reference(handle, self._codec)
        }
        if self.before_fork or (forked and not snapshot.has_data and not snapshot.definitions):
            watch.loans = loans
            return self._stamp(watch, None, None)
        marked = [id(each.value) for each in watch.linked]
        digester, start = digester_for(marked, by_address=forked), perf_counter()
        digest = digester.of(value)
        patience = 2 + 10 * (perf_counter() - start)
        ask = forked and digest and digester.size > _WORTH_ASKING and self.template
        if ask and baseline.is_unchanged(ask, [id(value), *marked], digest, patience):
            watch.loans = loans
            return self._stamp(watch, None, None)
        # A sealed object may have been edited already, so the worker's own cannot stand in for it.
        watch.loans = {address: loan for address, loan in loans.items() if loan[2] is None}
        return self._stamp(watch, digest or None, self._pack(watch))

    def _edited(self, old: Watch) -> Watch:
        watch = self._link(Watch(old.value, old.label, old.origin, old.edits + 1))
        watch.loans = old.loans
        packet = self._pack(watch)
        if isinstance(packet, bytes):
            return self._stamp(watch, None, packet)
        before = Version(*old.version)
        if refusal := _refusal(watch.snapshot) or (
            before.origin is None and type(before.packet) is str and packet
        ):
            watch.origin = None
            return self._stamp(watch, None, refusal)
        self._warn(*unsent(old.label, packet))
        watch.version, watch.pins, watch.linked = old.version, old.pins, old.linked
        watch.names |= old.names
        return watch

    def _link(self, watch: Watch) -> Watch:
        members = watch.snapshot.members
        for member, variable in self._owners.globals_among(members) if len(members) > 1 else ():
            if not self.is_packing(member) and kind_of(type(member)) not in (Kind.CLASS, Kind.MODULE):
                watch.linked.append(self.current(member, variable, force=True))
        watch.pins += [each.pins for each in watch.linked]
        return watch

    def _pack(self, watch: Watch) -> bytes | str:
        """A packet, or why there is none."""
        links: dict[int, Any] = {
            address: (place,)
            for address, (handle, place, digest) in watch.loans.items()
            if handle is not watch.value and watch.snapshot.sealed.get(address) == digest
        }
        links.update({id(each.value): index for index, each in enumerate(watch.linked)})
        try:
            packed = copying.pack(self._codec, watch.value, links, _INLINE)
        except Exception as error:
            if watch.origin is not None or watch.edits:
                return describe(error)
            why = self._codec.why_fresh or "it was set after the pool started"
            return f"{describe(error)}. Workers have not inherited it, because {why}"
        self.packed_bytes += packed.size
        watch.pins += packed.pins
        watch.names |= packed.names
        return packed.packet

    def _stamp(self, watch: Watch, digest: bytes | None, packet: bytes | str | None) -> Watch:
        watch.version = tuple(
            Version(
                token=next(self._tokens),
                label=watch.label,
                origin=watch.origin,
                digest=digest,
                packet=packet,
                linked=tuple(each.version for each in watch.linked),
                class_name=type(watch.value).__qualname__,
                has_generators=bool(watch.snapshot.generators),
            )
        )
        return watch


def _refusal(snapshot: Snapshot) -> str | None:
    """Why a worker's copy of it would hang, or swallow what it is given."""
    for handle in snapshot.handles:
        what = "a future" if isinstance(handle, concurrent.futures.Future) else needs_callers_thread(handle)
        if what:
            return f"it is or holds {what}, which works only in the caller's process"
    return None
