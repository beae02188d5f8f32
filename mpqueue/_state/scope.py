"""A scope is all that jobs have in common: their surroundings, the caller's settings, the values of the variables
that they reach, and the function if it has no state of its own. It is stored once, and reused while it is true.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from .._codec.values import Packed
from .._tuples import NamedTuple
from .owners import Variable, namespace_of
from .pacing import PAUSE, Pacer
from .snapshot import merged, still_defined
from .surroundings import Surroundings
from .variables import Binding, Reach
from .wire import MISSING

_FEW_FUNCTIONS = 8


class Context(NamedTuple):
    """What a scope takes from the caller's process as a whole."""

    surroundings: tuple[bytes | None, list[str], dict[str, str]]
    settings: object
    rows: dict[str, Packed]


class Scope:
    def __init__(
        self, block: Any, reach: Reach, context: Context, function: Packed | None, name: str, map: int
    ) -> None:
        self.key: bytes = block.reference
        self.function, self.name, self.map, self.context = function, name, map, context
        self.names = frozenset(reach.names)
        self.roots = reach.roots
        self.bindings: dict[Variable, tuple[Binding, int]] = reach.bindings
        self.wider: dict[Any, Scope] = {}
        """For a map: scopes like this one with more names, which its items have reached."""
        self._block = block


class Guard:
    """Tells whether a scope is still true. It runs at each `submit`, so it is laid out for speed.

    It holds the caller's values, which a scope must not: waiting jobs would keep every old value alive.
    """

    def __init__(
        self,
        scope: Scope,
        reach: Reach,
        pacer: Pacer,
        surroundings: Surroundings,
        settings: Callable[[], object],
    ) -> None:
        self.scope = scope
        self._pacer, self._surroundings, self._settings = pacer, surroundings, settings
        self._surroundings_then, self._settings_then, _ = scope.context
        self._variables = [
            (namespace_of(owner), name, seen.value) for (owner, name), seen in reach.seen.items()
        ]
        self._sizes = reach.sizes
        watches = {seen.watch: None for seen in reach.seen.values() if seen.watch}
        small = [watch.snapshot for watch in watches if not watch.paced]
        self._probes = merged([snapshot.probe for snapshot in small if snapshot.has_data])
        self._large = [watch.paced for watch in watches if watch.paced]
        self._has_data = bool(self._sizes or self._probes or self._large)
        self._definitions = [*{each[0]: each for snapshot in small for each in snapshot.definitions}.values()]
        self._caches = [cache for snapshot in small for cache in snapshot.caches]
        # Code that calls no library cannot depend on a setting, nor is a function often edited inside a burst.
        self._always_settings = reach.uses_libraries or any(
            watch.snapshot.uses_libraries for watch in watches
        )
        self._always_definitions = self._definitions if len(self._definitions) <= _FEW_FUNCTIONS else []
        self._waits, self._asked_at = pacer.waits, perf_counter()

    def holds(self) -> bool:
        for namespace, name, value in self._variables:
            if namespace.get(name, MISSING) is not value:
                return False
        if self._has_data and not self._data_holds():
            return False
        now, waits = perf_counter(), self._pacer.waits
        if waits != self._waits or now - self._asked_at > PAUSE:
            if self._settings() is not self._settings_then or (self._definitions and not self._code_holds()):
                return False
            self._waits = waits
        elif (self._always_settings and self._settings() is not self._settings_then) or (
            self._always_definitions and not still_defined(self._always_definitions)
        ):
            return False
        self._asked_at = now
        return self._surroundings.now() is self._surroundings_then

    def _data_holds(self) -> bool:
        for namespace, size in self._sizes:
            if len(namespace) != size:
                return False
        for probe in self._probes:
            if not probe.holds():
                return False
        return not self._large or all(map(self._pacer.holds, self._large))

    def _code_holds(self) -> bool:
        return still_defined(self._definitions) and (
            not self._caches or all(each.holds() for each in self._caches)
        )
