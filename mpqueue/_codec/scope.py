"""A scope is all that jobs have in common.

That is their surroundings, the versions of the script's globals that they reach, and the function if it has no
state of its own. It is stored once, and reused for as long as it is true.
"""

from __future__ import annotations

import ctypes
import marshal
import sys
from typing import Any

from .._shm.arena import Arena
from .._shm.segment import libc_with_gil
from . import modules
from .bindings import MISSING, Binding, submodules
from .naming import script_globals
from .plain import fingerprint
from .values import Packed

_LONGEST_PATH = ctypes.c_size_t(8192)

_getcwd = libc_with_gil["getcwd"]
_getcwd.restype = ctypes.c_void_p


class Surroundings:
    def __init__(self) -> None:
        self._cwd = ctypes.create_string_buffer(_LONGEST_PATH.value)
        self._modules = set(sys.modules)
        self._path: list[str] | None = None
        self._known: tuple[bytes | None, list[str], dict[str, str]] = (None, [], {})

    def now(self) -> tuple[bytes | None, list[str], dict[str, str]]:
        """The working directory, `sys.path`, and the files of own modules imported since the pool started.

        It is the same object for as long as they are the same.
        """
        cwd = self._cwd.value if _getcwd(self._cwd, _LONGEST_PATH) else None
        known = self._known
        if cwd != known[0] or len(sys.modules) != len(self._modules) or sys.path != self._path:
            loaded = set(sys.modules)
            files = known[2] | modules.files_of(loaded - self._modules)
            now = cwd, [entry for entry in sys.path if type(entry) is str], files
            self._known = known if now == known else now
            self._modules, self._path = loaded, list(sys.path)
        return self._known


class Scope:
    def __init__(
        self,
        arena: Arena,
        surroundings: Surroundings,
        bindings: dict[str, Binding | None],
        function: Packed | None,
        name: str,
    ) -> None:
        self.bindings, self.function, self.name = bindings, function, name
        self.wider: dict[Any, Scope] = {}
        """Scopes like this one that have more names, which arguments have reached."""
        self._surroundings, self._surroundings_then = surroundings, surroundings.now()
        self._lookup = script_globals().get
        bound = [binding for binding in bindings.values() if binding]
        values = {
            key: each.seen.holder() if each else MISSING for key, each in bindings.items() if key[0] != "."
        }
        self._identities = list(values.items())
        self._contents = [(values[each.name], each.seen.content) for each in bound if each.seen.content]
        versions = [(binding.name, binding.version, binding.source) for binding in bound]
        parts = self._surroundings_then, versions, submodules(bindings), function and function.packet, name
        self._block = arena.store([marshal.dumps(parts)])
        self.key = self._block.reference

    def holds(self) -> bool:
        if self._identities:
            lookup = self._lookup
            for name, value in self._identities:
                if lookup(name, MISSING) is not value:
                    return False
            for value, content in self._contents:
                if fingerprint(value) != content:
                    return False
        return self._surroundings.now() is self._surroundings_then
