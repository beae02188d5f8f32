"""A worker's end of following. It writes only what the caller has changed, so the worker's own work stays."""

from __future__ import annotations

import gc
import importlib
import pickle
import sys
import weakref
from functools import partial
from typing import Any, NoReturn

from ..._codec.exceptions import untravelled
from ..._codec.worker import WorkerCodec
from ..attributes import MISSING, attributes_of, slots_of
from ..looking.kinds import entries_of
from ..looking.look import Look
from ..randomness.streams import Streams
from ..reaching.variables import namespace_of
from ..wire import (
    ABSENT,
    FAIL,
    KEEP,
    VARIABLE,
    Binding,
    Copy,
    Memo,
    Offer,
    Route,
    Variables,
    Warn,
    is_empty_container,
)
from . import finalisers, pickling
from .parcel import digest_of_offer
from .snapshot import places


class _LoadedCopy:
    """The values of a copy. They stay for as long as a variable has one, or a value that links to one."""

    def __init__(self) -> None:
        self.values: dict[int, Any] | None = None
        """`None` if the worker's own serve."""
        self.links: list[_LoadedCopy] = []


class _Slot:
    """A variable for which the caller has sent a copy."""

    def __init__(self, holder: object, route: Route, binding: Binding) -> None:
        self.holder, self.name, self.is_attribute = holder, route[-1], len(route) > 2
        self.numbers = binding.number, binding.holder
        self.serial, self.loaded = 0, _LoadedCopy()
        self.is_bound = False
        self.other: Any = MISSING
        """The worker's own value while the copy is bound, and otherwise the copy, or what a job has made of it."""

    def read(self) -> Any:
        return namespace_of(self.holder).get(self.name, MISSING)

    def own(self) -> Any:
        return self.other if self.is_bound else self.read()

    def bind(self, bound: bool) -> None:
        if bound != self.is_bound and self.loaded.values is not None:
            now, self.is_bound = self.read(), bound
            _write(self.holder, self.name, self.other)
            self.other = now


class _Unfilled:
    """A memo as it was before any job had reached it."""

    def __init__(self, copy: tuple[int, int], value: Any) -> None:
        self.copy, self.value, self.was_empty = copy, value, is_empty_container(value)
        self.stamps: dict[str, tuple[int, ...]] = {}


class Mirror:
    def __init__(self, codec: WorkerCodec, streams: Streams, warn: Warn) -> None:
        self._initialized: set[str] = set()
        """The script's globals that the initializer made. They stay, even if the caller later uses the same name."""
        self._codec, self._streams, self._warn = codec, streams, warn
        self._slots: dict[int, _Slot] = {}
        self._loaded: weakref.WeakValueDictionary[int, _LoadedCopy] = weakref.WeakValueDictionary()
        self._stamps: dict[int, tuple[int, ...]] = {}
        self._unfilled: dict[tuple[int, bool], _Unfilled] = {}  # for the worker's own, and for the last copy
        self._with_streams: set[Route] = set()
        self._pruned: set[Route] = set()
        self._inherited: list[Any] = []  # the results that caches had at the fork

    def enter(self, variables: Variables) -> None:
        """Raises if a variable that the job names cannot be had."""
        bindings = [Binding(*each) for each in variables.bindings]
        self._restore_others({each.number for each in bindings}, variables.reached)
        self._bind(bindings)
        for route in variables.generators:
            if route not in self._with_streams and (look := self._look_at(route)):
                self._streams.derive(look.generators)
                self._with_streams.add(route)
        for number, route, stamp in variables.caches:
            if self._stamps.get(number, ()) != stamp and (look := self._look_at(route)):
                self._stamps[number] = stamp
                self._clear(look.caches)
        for memo in variables.memos:
            self._empty_if_outdated(Memo(*memo))

    def note_initializer(self, made: set[str]) -> None:
        """It has run, and `made` these globals. What it has put in memos is to stay."""
        self._initialized, self._unfilled = made, {}

    def release(self, serials: list[int], classes: list[type]) -> None:
        """Let go of the copies and the classes that the caller has dropped. A job that needs one loads it again."""
        dropped = {*map(id, classes)}
        for number, slot in list(self._slots.items()):
            if slot.serial in serials or id(slot.holder) in dropped:
                self._slots.pop(number).bind(False)

    def _restore_others(self, bound: set[int], reached: list[int] | None) -> None:
        """Jobs come in any order, so a job may need the worker's own value where an earlier one has bound a copy."""
        others = [slot for number, slot in self._slots.items() if slot.is_bound and number not in bound]
        numbers = set(reached if others and reached else ())
        for slot in reversed(others):
            is_needed = slot.other is not MISSING if reached is None else not numbers.isdisjoint(slot.numbers)
            if is_needed or slot.is_attribute:  # An attribute may be reached by another path too.
                slot.bind(False)

    def _bind(self, pending: list[Binding]) -> None:
        while failed := [(each, error) for each in pending if (error := self._try(each))]:
            if len(failed) == len(pending):
                break
            pending = [each for each, _ in failed]  # To load one may need a variable that came after it.
        for each, error in failed:
            self._do_without(each, error)

    def _look_at(self, route: Route) -> Look | None:
        value = self._value_at(route)
        return None if type(value) is _Unavailable else Look(value, hashing=False)

    def _clear(self, caches: list[Any]) -> None:
        """Inherited results are kept, or they would be finalised. They are frozen, so `get_objects` omits them."""
        if held := [each for cached in caches for each in entries_of(cached) if gc.is_tracked(each)]:
            own = {*map(id, gc.get_objects())}
            self._inherited += [each for each in held if id(each) not in own]
        for cached in caches:
            cached.cache_clear()

    def _empty_if_outdated(self, memo: Memo) -> None:
        holder, name, key = self._value_at(memo.route[:-1]), memo.route[-1], (memo.number, any(memo.copy))
        if (unfilled := self._unfilled.get(key)) is None or unfilled.copy != memo.copy:
            unfilled = self._unfilled[key] = _Unfilled(memo.copy, namespace_of(holder).get(name, MISSING))
        if unfilled.stamps.get(memo.function, ()) != memo.stamp:
            unfilled.stamps[memo.function] = memo.stamp
            _write(holder, name, unfilled.value)
            if unfilled.was_empty:
                unfilled.value.clear()

    def _try(self, binding: Binding) -> Exception | None:
        copy = Copy(*binding.copy)
        route = copy.routes[binding.place]
        try:
            if route[0] != "__main__" or route[1] not in self._initialized:
                slot = self._slot(binding, route)
                if slot.serial != copy.serial:
                    slot.bind(False)
                    self._loaded[copy.serial] = loaded = self._loaded.get(copy.serial) or self._load(copy)
                    slot.serial, slot.loaded = copy.serial, loaded
                    slot.other = (loaded.values or {}).get(binding.place, MISSING)
                slot.bind(True)
        except Exception as error:
            return error
        return None

    def _slot(self, binding: Binding, route: Route) -> _Slot:
        slot = self._slots.get(binding.number)
        holder = self._value_at(route[:-1]) if slot is None or slot.is_attribute else slot.holder
        if slot is None or slot.holder is not holder:
            if slot:
                slot.bind(False)
            slot = self._slots[binding.number] = _Slot(holder, route, binding)
        return slot

    def _do_without(self, binding: Binding, error: Exception) -> None:
        if binding.on_failure == FAIL:
            raise error
        if slot := self._slots.get(binding.number):
            slot.bind(False)
            slot.serial, slot.loaded = 0, _LoadedCopy()
            if binding.on_failure != KEEP:
                slot.loaded.values, slot.other = {}, _Unavailable(error)
                slot.bind(True)
                if slot.is_attribute:  # The job has the instance at hand, and may only ask what is there.
                    self._warn(Copy(*binding.copy).label, f"a job lacks an attribute: {error}")
            elif slot.read() is MISSING:
                _write(slot.holder, slot.name, None)  # as it is before a first use

    def _load(self, copy: Copy) -> _LoadedCopy:
        loaded, offer = _LoadedCopy(), Offer(*copy.offer) if copy.offer else None
        if offer and self._has_equal(copy, offer):
            if offer.attributes is not None:
                self._drop_deleted(copy.routes[0], offer.attributes)
            return loaded
        if isinstance(copy.packet, bytes):
            loaded.values = self._unpack(copy.packet, copy.label, loaded)
            if copy.has_generators:
                self._streams.derive(Look(loaded.values, hashing=False).generators)
        elif not (offer and type(self._own_at(copy.routes[0])).__qualname__ == offer.class_name):
            raise pickle.PicklingError(f"the job uses {copy.label}, which cannot be pickled: {copy.packet}")
        if offer and offer.warning:
            self._warn(copy.label, offer.warning)
        return loaded

    def _has_equal(self, copy: Copy, offer: Offer) -> bool:
        """Whether the values that this worker has made itself equal the caller's."""
        own = [self._own_at(route) for route in copy.routes]
        linked = [id(self._value_at(route)) for route in offer.links]
        return offer.digest == digest_of_offer(own, linked, is_blank=offer.attributes is not None)

    def _drop_deleted(self, route: Route, attributes: tuple[str, ...]) -> None:
        """Remove the attributes that this worker's import has set and the caller's instance lacks.

        It is done only once, so that what jobs add later stays.
        """
        if route not in self._pruned:
            self._pruned.add(route)
            for name in namespace_of(own := self._own_at(route)).keys() - attributes:
                _write(own, name, MISSING)

    def _unpack(self, packet: bytes, label: str, loaded: _LoadedCopy) -> Any:
        try:
            return pickling.unpack(self._codec, packet, partial(self._follow, label, loaded))
        except pickle.PicklingError:
            raise
        except Exception as error:
            raise untravelled(pickle.UnpicklingError, label, error) from error

    def _follow(self, label: str, loaded: _LoadedCopy, link: tuple[Any, ...]) -> Any:
        kind, route, *place = link
        if kind == ABSENT:
            return _Unavailable(pickle.PicklingError(f"the job uses a part of {label} that is {route}"))
        if kind == VARIABLE:
            loaded.links += [slot.loaded] if (slot := self._slot_at(route)) else []
            return self._value_at(route)
        handles = Look(self._own_at(route), hashing=False).handles
        for handle, at in places(handles, by_address=type(place[0]) is int):
            if at == place[0]:
                return handle
        raise LookupError("it holds a lock, a file or the like that this worker no longer has")

    def _value_at(self, route: Route) -> Any:
        owner, *names = route
        if isinstance(owner, bytes):
            value = self._codec.unpack(owner)
        else:
            value = sys.modules.get(owner) or importlib.import_module(owner)
        for name in names:
            if type(value) is _Unavailable:
                _fail(value)
            value = namespace_of(value).get(name, MISSING)
        return value

    def _slot_at(self, route: Route) -> _Slot | None:
        holder = self._value_at(route[:-1])
        return next(
            (each for each in self._slots.values() if each.name == route[-1] and each.holder is holder), None
        )

    def _own_at(self, route: Route) -> Any:
        return slot.own() if (slot := self._slot_at(route)) else self._value_at(route)


def _write(holder: object, name: str, value: object) -> None:
    """The holder's own hooks do not run, since they have run in the caller."""
    if value is MISSING and name not in namespace_of(holder):
        return
    if issubclass(type(holder), type):
        value = finalisers.guarded(value) if name == "__del__" else value
        type.__delattr__(holder, name) if value is MISSING else type.__setattr__(holder, name, value)
    elif slot := slots_of(type(holder)).get(name):
        slot.__delete__(holder) if value is MISSING else slot.__set__(holder, value)
    elif value is MISSING:
        del attributes_of(holder)[name]
    else:
        attributes_of(holder)[name] = value


class _Unavailable:
    """Stands in for a value that could not be sent, and fails the job that uses it."""

    __slots__ = ("error",)

    def __init__(self, error: Exception) -> None:
        object.__setattr__(self, "error", error)

    def __getattribute__(self, name: str) -> Any:
        return _Unavailable if name == "__class__" else _fail(self)


def _fail(unavailable: _Unavailable, *args: Any, **kwargs: Any) -> NoReturn:
    raise object.__getattribute__(unavailable, "error").with_traceback(None)


for _operation in (
    *("setattr", "call", "bool", "len", "iter", "next", "contains", "getitem", "setitem", "enter", "exit"),
    *("repr", "str", "format", "eq", "ne", "lt", "le", "gt", "ge", "index", "float", "fspath"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "matmul", "rmatmul"),
):
    setattr(_Unavailable, f"__{_operation}__", _fail)
