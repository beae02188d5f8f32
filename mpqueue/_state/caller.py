"""The caller's end: makes the scopes of calls."""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import socket
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Protocol

from .._channel.layout import INLINE
from .._codec import modules, naming
from .._codec.caller import CallerCodec, Inheritance
from .._codec.exceptions import describe
from .._codec.functions import Recipe
from .._codec.pickler import Pickler, Reduction
from .._codec.values import Packed
from .following import finalisers
from .following.ledger import Ledger
from .following.pacing import Pacer
from .following.pickling import LastingPickler
from .following.update import GIVEN, Outdated, Request, bring_up_to_date
from .following.view import VariableView
from .forking import signals
from .forking.threads import users_threads
from .looking.look import AFFORDABLE, Look
from .looking.names import Name, names_in
from .reaching.variables import value_of
from .scope import Context, Guard, Scope
from .settings import SettingsReader, Values
from .shared_objects import Originals
from .surroundings import Surroundings
from .wire import Description

NO_NAMES: frozenset[Name] = frozenset()

_SWEEP_SCOPES, _SWEEP_BYTES = 256, 16 << 20
_RECENT_CLASSES = 4
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Restarter(Protocol):
    """What following asks of the pool. The answers are why it cannot restart, as a clause, or else `None`."""

    def why_not_restart(self, scope: Scope | None) -> str | None:
        """`scope` is that of the map that asks, if one does."""

    def try_restart(self, label: str) -> str | None:
        """`label` is that of the variable which calls for it."""


class CallerState(CallerCodec):
    """Until it is told that workers have started, it sends no variable, which is right for jobs that run inline."""

    def __init__(self, files: tuple[int, int], workers: int, *, follows: bool = False) -> None:
        super().__init__(files, workers)
        self.restarter: Restarter | None = None
        self.pacer = Pacer(self.warn)
        self.surroundings = Surroundings(self.inherited_modules)
        self.guards: dict[Any, Guard] = {}
        """For the scopes that may still be true, by their functions or other keys."""
        self.open_maps: dict[int, Scope] = {}
        """The widest scope of each map that has not ended, by its number."""
        self.warnings: list[str] = []
        """They wait to be issued, since a filter may turn one into an exception in the middle of an update."""
        self._follows, self._is_closed = follows, False
        self._ledger: Ledger | None = None
        self._shared = Originals(self, self.pacer)
        self._settings = SettingsReader()
        self._settings_at_start: Values = {}  # those that the template has without being told
        self._fixed_settings: Values | None = None  # for a pool that does not follow
        self._rows: dict[str, tuple[object, Packed]] = {}
        self._always = NO_NAMES
        self._just_started = 0  # the thread that has started the workers, until it is back in its program
        self._maps = self._scopes_since_sweep = self._sent_at_sweep = 0
        self._warned: set[str] = set()

    # The start of a set of workers.

    def settings_now(self) -> Values:
        return self._settings.now(thorough=True)

    def forked(
        self, inheritance: Inheritance, template: socket.socket, settings: Values, setup: object
    ) -> None:
        """`settings` are those that the template has, and `setup` is the user's code that each worker runs."""
        self.inherit(inheritance)
        self._begin(template, settings, setup)

    def prepare_fresh(self, why: str, settings: Values, setup: object) -> None:
        self.inherit_nothing(why)
        self._begin(None, settings, setup)

    def _begin(self, template: socket.socket | None, settings: Values, setup: object) -> None:
        self._hang_up()
        ledger = Ledger(self, self.pacer, self._ledger, template, follows=self._follows)
        self.guards, self._ledger = {}, ledger
        if self._is_closed:  # Another thread has shut the pool down during a restart.
            self._hang_up()
        self._settings_at_start = settings
        self._always = Look(setup, AFFORDABLE, hashing=False).names()
        if not self._follows:
            self._fixed_settings = settings if template else self.settings_now()

    def _hang_up(self) -> None:
        if (ledger := self._ledger) and ledger.template:
            ledger.template.close()

    def scope_of_setup(self, names: frozenset[Name]) -> Scope:
        """What a fresh worker needs before its initializer runs. `names` are those that pickling the setup has met."""
        self._always |= names
        with self.mutex:
            return self._store(*self._update(NO_NAMES, None), None, "", 0)

    @contextlib.contextmanager
    def just_started(self) -> Iterator[None]:
        """Around the call that has started the workers. Nothing can have changed since, so it compares nothing."""
        try:
            self._just_started = threading.get_ident()
            yield
        finally:
            self._just_started = 0

    # Jobs and maps.

    def scope_of(self, key: object, fn: object, names: frozenset[Name]) -> Scope:
        """A scope for calls of `fn`, or of what their payloads name, that is guarded under the key."""
        with self.mutex:
            packed = None if fn is None else self.pack((fn, ()), INLINE)
            if type(fn) is Recipe and modules.is_users(fn.module):
                names |= names_in(fn.code, fn.module)
            view, context = self._update(names | packed.names if packed else names, None)
            name = fn.qualname if type(fn) is Recipe else naming.name_of(fn) if packed else ""
            scope = self._store(view, context, packed, name, 0)
            # A function that no variable holds is pickled into the scope, where a guard would miss its edits.
            is_lasting = type(fn) is not types.FunctionType or naming.is_named(fn)
            self.guards.pop(key, None)
            if is_lasting and (guard := self._guard(view, context)):
                guard.scope, guard.is_inert = scope, _is_inert(fn)
                self.guards[key] = guard
            return scope

    def freeze(self, fn: object) -> Scope:
        """A scope with a map's function and all that it reaches, as they are now. Raises `PicklingError`."""
        try:
            with self.mutex:
                self.pacer.epoch += 1
                if self._follows:
                    self.settings_now()
                pickler = LastingPickler(self)
                packed = self.pack_with(pickler, (fn, pickler.generators), INLINE)
                guard = self.guards.get(key := ("map", packed.names))
                if guard is not None and guard.holds(False):
                    view, context, is_as_forked = guard.view, guard.context, False
                else:
                    view, context = self._update(packed.names, None)
                    if guard := self._guard(view, context):
                        self.guards[key] = guard
                    is_as_forked = view.as_forked
                self._maps += 1
                scope = self._store(view, context, packed, naming.name_of(fn), self._maps)
                scope.is_as_forked, self.open_maps[scope.map] = is_as_forked, scope
                return scope
        except Exception as error:
            raise self.blame(fn, (), {}, error) from error

    def widen(self, scope: Scope, names: frozenset[Name]) -> Scope:
        """The scope for items of a map that bring these names. The variables that the map has already stay fixed."""
        widest = self.open_maps.get(scope.map, scope)
        if names <= widest.view.names:
            return widest
        with self.mutex:
            view, context = self._update(widest.view.roots | names, widest)
            wider = self._store(view, context, scope.function, scope.name, scope.map)
            wider.is_as_forked = view.as_forked
            if scope.map in self.open_maps:
                self.open_maps[scope.map] = wider
            return wider

    def end_map(self, scope: Scope) -> None:
        self.open_maps.pop(scope.map, None)

    # Warnings.

    def warn(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self.warnings.append(f"mpqueue: {text}")

    def issue_warnings(self) -> None:
        frame, level = sys._getframe(), 1  # noqa: SLF001
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        while self.warnings:
            warnings.warn(self.warnings.pop(0), RuntimeWarning, stacklevel=level)

    # Memory.

    def share(self, value: object, shape: object, dtype: object) -> Any:
        shared = super().share(value, shape, dtype)
        self._shared.add(shared)
        return shared

    def trim(self) -> None:
        if self.mutex.acquire(blocking=False):
            try:
                self._sweep(0)
            finally:
                self.mutex.release()
        super().trim()

    def close(self) -> None:
        self._is_closed = True
        super().close()
        self._shared.close()
        self._hang_up()
        self.guards, self.open_maps, self._rows, self._ledger, self.restarter = {}, {}, {}, None, None
        self.pacer.passed_over.clear()

    def _sweep(self, recent_classes: int) -> None:
        """Let go of the guards and old records, which keep copies and classes that the program may have dropped."""
        self.guards = {}
        if self._ledger:
            self._ledger.sweep(recent_classes)

    # What the pickler asks.

    def refer_to_shared(self, obj: object, pickler: Pickler) -> Reduction | None:
        return self._shared.refer(obj, pickler)

    def reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        spared = self._follows and finalisers.must_be_spared(cls, is_variable=False)
        return finalisers.reduce if spared else super().reducer_for(cls)

    def note(self, obj: Any, pickler: Pickler) -> None:
        if type(obj) is not types.FunctionType:
            pickler.names |= {obj if isinstance(obj, type) else (obj.__name__,)}
        elif not pickler.bundle or not pickler.names.issuperset(pickler.bundle.values()):
            # The methods of a class that is being sent are reached through that class, as ones that may be called.
            pickler.names |= names_in(obj.__code__, naming.home_of(obj) or "")

    def refer_to_value(self, obj: object, variable: tuple[str, str], pickler: Pickler) -> Reduction | None:
        """The object goes by the name of its variable, which the scope then binds to it in the worker."""
        path = (variable[0], *variable[1].split("."))
        pickler.names |= {path}
        is_ours = variable[0] == "__main__" or variable[0] in self.inherited_modules
        if not self._follows and is_ours and callable(obj) and not self.is_inherited(value_of(path[:2])):
            pickler.names |= {(GIVEN, *path)}
        return super().refer_to_value(obj, variable, pickler)

    # Making scopes.

    def _update(self, names: frozenset[Name], base: Scope | None) -> tuple[VariableView, Context]:
        """This may restart the pool. `base` is an earlier scope of the same map."""
        obstacle = functools.partial(self._why_not_restart, base)
        try:
            return self._view(names, base, obstacle, just_started=self._just_started == threading.get_ident())
        except Outdated as outdated:
            label, began = outdated.args[0], perf_counter()
        assert self.restarter
        if why := self.restarter.try_restart(label):
            made = self._view(names, base, lambda: why, just_started=False)
        else:
            made = self._view(names, None, lambda: "it has only just done so", just_started=True)
        self.pacer.charge(label, perf_counter() - began, elsewhere=True)
        return made

    def _why_not_restart(self, base: Scope | None) -> str | None:
        return self.restarter.why_not_restart(base) if self.restarter else "it was starting"

    def _view(
        self,
        names: frozenset[Name],
        base: Scope | None,
        obstacle: Callable[[], str | None],
        *,
        just_started: bool,
    ) -> tuple[VariableView, Context]:
        context, ledger = base.context if base else self._context(), self._ledger
        if ledger is None:
            return VariableView(names), context
        as_forked = self._follows and bool(ledger.template) and (base.is_as_forked if base else just_started)
        request = Request(
            names=names,
            possible=self._always.union(*(row.names for row in context.rows.values())),
            obstacle=(lambda: "the job belongs to a map that has begun") if as_forked else obstacle,
            known=base.view.records if base else {},
            as_forked=as_forked,
            just_forked=as_forked and just_started and not (users_threads() or signals.any_is_users()),
        )
        return VariableView.of(bring_up_to_date(ledger, request)), context

    def _context(self) -> Context:
        settings = self._settings.now() if self._fixed_settings is None else self._fixed_settings
        changed = {}
        for name, row in settings.items() if self._ledger else ():
            if row is not self._settings_at_start.get(name):
                if name not in self._rows or self._rows[name][0] is not row:
                    self._rows[name] = row, self._pack_row(name, row)
                changed[name] = self._rows[name][1]
        return Context(self.surroundings.now(), settings, changed)

    def _pack_row(self, name: str, row: dict[Any, Any]) -> Packed:
        try:
            return self.pack(row, 0)
        except Exception:
            return self.pack(dict(self._portable(name, row.items())), 0)

    def _portable(self, name: str, items: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Any, Any]]:
        for key, value in items:
            try:
                Pickler(self).dump((key, value))
            except Exception as error:
                self.warn(
                    f"{name} {key!r}", f"jobs do not see the setting {key!r} ({name}): {describe(error)}"
                )
            else:
                yield key, value

    def _guard(self, view: VariableView, context: Context) -> Guard | None:
        if not view.can_be_checked:
            return None
        return Guard(view, context, self.surroundings, self._settings.now if self._follows else None)

    def _store(
        self, view: VariableView, context: Context, function: Packed | None, name: str, map: int
    ) -> Scope:
        self._scopes_since_sweep += 1
        sent = self.catalog.defined_bytes + (self._ledger.packed_bytes if self._ledger else 0)
        if self._scopes_since_sweep >= _SWEEP_SCOPES or sent - self._sent_at_sweep >= _SWEEP_BYTES:
            self._scopes_since_sweep, self._sent_at_sweep = 0, sent
            self._sweep(_RECENT_CLASSES)
        description = Description(
            surroundings=context.surroundings,
            settings={row: packed.packet for row, packed in context.rows.items()},
            variables=view.packet,
            function=function and function.packet,
            name=name,
            map=map,
            open_maps=(self._maps, [*self.open_maps, map]),
            census=self.catalog.census(),
            released=list(self._ledger.released) if self._ledger else [],
        )
        return Scope(
            self.arena.store([marshal.dumps(tuple(description))]), view, context, function, name, map
        )


def _is_inert(fn: object) -> bool:
    if type(fn) is types.FunctionType and not (fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__):
        code = fn.__code__
    elif type(fn) is Recipe:
        code = fn.code
    else:
        return False
    return not code.co_names and not any(type(each) is types.CodeType for each in code.co_consts)
