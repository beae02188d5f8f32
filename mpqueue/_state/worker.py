"""A worker's end: enters the scope that a job names."""

from __future__ import annotations

import gc
import importlib
import marshal
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from .._channel.arena import Arena
from .._codec import modules
from .._codec.catalog import Holder
from .._codec.exceptions import describe, untravelled
from .._codec.worker import WorkerCodec
from .._tuples import NamedTuple
from .following.mirror import Mirror
from .randomness.streams import Streams
from .settings import SettingsWriter, Values
from .shared_objects import Copies
from .wire import Description, Variables, Warn

_MOST_SCOPES = 256


class Entered(NamedTuple):
    function: Any
    name: str
    cwd: bytes | None


class WorkerState(WorkerCodec):
    def __init__(
        self,
        key: int,
        arena: Arena,
        inherited: dict[int, Holder],
        settings: Values,
        streams: Streams,
        warn: Warn,
    ) -> None:
        super().__init__(key, arena, inherited)
        self.files: dict[str, str] = {}
        """Where the caller found those of its own modules that this worker has not inherited."""
        self.mirror = Mirror(self, streams, warn)
        self.shared = Copies(self, warn)
        self._streams, self._warn = streams, warn
        self._settings_at_start, self._settings = settings, SettingsWriter(settings)
        self._rows: dict[str, bytes] = {}
        self._scopes: dict[bytes, tuple[Description, Variables]] = {}
        self._functions: dict[bytes, Any] = {}  # by scope
        self._map_functions: dict[int, Any] = {}

    def enter(self, key: bytes) -> Entered:
        """Make the user's variables and the settings what they were for this scope, and load its function."""
        scope, variables = self._scopes.get(key) or self._read(key)
        self.mirror.enter(variables)
        if scope.settings != self._rows:
            self._settings.apply(self._settings_at_start | dict(self._load_rows(scope.settings)))
            self._rows = scope.settings
        functions: dict[Any, Any] = self._map_functions if scope.map else self._functions
        if scope.function and (scope.map or key) not in functions:
            try:
                function, generators = self.unpack(scope.function)
            except pickle.PicklingError:
                raise
            except Exception as error:
                raise untravelled(
                    pickle.UnpicklingError, f"the function of job {scope.name!r}", error
                ) from error
            self._streams.derive(generators)
            functions[scope.map or key] = function
        return Entered(functions.get(scope.map or key), scope.name, scope.surroundings[0])

    def recall_shared(self, flag: tuple[Any, int], packet: bytes) -> Any:
        return self.shared.get(flag, packet)

    def _read(self, key: bytes) -> tuple[Description, Variables]:
        scope = Description(*marshal.loads(self.arena.load(key)[0]))
        _, path, files = scope.surroundings
        for place, entry in enumerate(path):
            if entry not in sys.path:
                sys.path.insert(place, entry)
        if not files.items() <= self.files.items():
            self.files.update(files)
            modules.adopt(files)
            importlib.invalidate_caches()
        self._let_go(scope)
        self._scopes[key] = scope, Variables(*marshal.loads(scope.variables))
        return self._scopes[key]

    def _let_go(self, scope: Description) -> None:
        """Free what the caller had dropped when it made this scope."""
        if len(self._scopes) >= _MOST_SCOPES:
            self._scopes = {}
        self._functions = {}  # They are quick to find again, and any of them may have been replaced.
        last, still_open = scope.open_maps
        for number in [each for each in self._map_functions if each <= last and each not in still_open]:
            del self._map_functions[number]
        classes = self.twins.drop_others(scope.census)
        self.mirror.release(scope.released, classes)
        if classes:
            classes.clear()
            gc.collect()  # Every class is part of a cycle.

    def _load_rows(self, packets: dict[str, bytes]) -> Iterator[tuple[str, Any]]:
        for name, packet in packets.items():
            try:
                yield name, self.unpack(packet)
            except Exception as error:
                self._warn(name, f"jobs do not see the caller's {name} settings: {describe(error)}")
