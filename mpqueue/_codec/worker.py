"""A worker's end of the codec: enters the scope that a job names."""

from __future__ import annotations

import contextlib
import importlib
import marshal
import pickle
import sys
from typing import Any, NamedTuple

from .._shm.arena import Arena
from .arrays import WorkerArrays
from .catalog import Twins
from .exceptions import untravelled
from .naming import script_globals
from .pickler import Pickler, Reduction
from .values import Codec, size_of

_MOST_SCOPES, _MOST_SCOPE_BYTES = 256, 64 << 20


class Entered(NamedTuple):
    function: Any
    name: str
    cwd: bytes | None


class WorkerCodec(Codec):
    def __init__(self, key: int, arena: Arena, inherited: dict[int, Any]) -> None:
        super().__init__(key, arena)
        self.arrays: WorkerArrays = WorkerArrays(key, arena.files)
        self.files: dict[str, str] = {}
        """Where the caller found its own modules."""
        self.own: set[str] = set()
        """Globals that the initializer made. A later variable of that name in the caller is another thing."""
        self._twins = Twins(self, inherited)
        self._scopes: dict[bytes, tuple[list[Any], Entered]] = {}
        self._scope_bytes = 0
        self._versions: dict[str, int] = {}
        self._originals: dict[str, Any] = {}  # version 0 of the names that now have another

    def enter(self, key: bytes) -> Entered:
        """Make the script's globals what they were for this scope, and load its function."""
        if known := self._scopes.get(key):
            self._bind(known[0])
            return known[1]
        (cwd, path, files), versions, submodules, packet, name = marshal.loads(self.arena.load(key)[0])
        self.files.update(files)
        for place, entry in enumerate(path):
            if entry not in sys.path:
                sys.path.insert(place, entry)
        if files:
            importlib.invalidate_caches()
        for module in submodules:
            with contextlib.suppress(ImportError):  # only a guess that the job uses it
                importlib.import_module(module)
        self._bind(versions)
        function = None
        if packet:
            try:
                packet = self.detach(packet)
                function = self.unpack(packet)
            except Exception as error:
                raise untravelled(pickle.UnpicklingError, f"the function of job {name!r}", error) from error
            self._scope_bytes += size_of(packet) + self.arrays.borrowed_bytes()
        if len(self._scopes) >= _MOST_SCOPES or self._scope_bytes > _MOST_SCOPE_BYTES:
            self._scopes, self._scope_bytes = {}, 0
        self._scopes[key] = versions, Entered(function, name, cwd)
        return self._scopes[key][1]

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
        return self._twins.refer(obj)

    def recall(self, token: int, definition: bytes | None) -> Any:
        return self._twins.lookup(token, definition)

    def _bind(self, versions: list[tuple[str, int, bytes | str | None]]) -> None:
        namespace = script_globals()
        for name, version, source in versions:
            if name in self.own:
                continue
            held = self._versions.get(name, 0)
            if held == version and (version or source is None or name in namespace):
                continue
            if held == 0 and name in namespace:
                self._originals[name] = namespace[name]
            if version == 0 and name in self._originals:
                namespace[name] = self._originals.pop(name)
            elif source is None:
                namespace.pop(name, None)
            elif isinstance(source, str):
                raise pickle.PicklingError(
                    f"the job uses the global {name!r}, which cannot be pickled: {source}"
                )
            else:
                try:
                    namespace[name] = self.unpack(source)
                except Exception as error:
                    raise untravelled(pickle.UnpicklingError, f"the global {name!r}", error) from error
            self._versions[name] = version
