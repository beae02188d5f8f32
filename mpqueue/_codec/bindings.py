"""Versions of the script's globals, as the caller sees them.

Version 0 of a name is what it was when the pool started. A worker that has the name already, by fork or from
the initializer, keeps what it has for version 0. Rebinding the name, or editing small plain data, makes a new
version, which is pickled once.
"""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .catalog import Holder, hold
from .exceptions import describe
from .naming import script_globals
from .plain import IMMUTABLE, fingerprint
from .reach import names_reached_by
from .values import Codec

MISSING = object()

_INLINE = 256


class _Seen(NamedTuple):
    holder: Holder
    content: bytes | None
    """A fingerprint, if the value is plain data that can be edited."""

    @classmethod
    def of(cls, value: Any) -> _Seen:
        return cls(hold(value), None if type(value) in IMMUTABLE else fingerprint(value))

    def matches(self, value: Any) -> bool:
        held = self.holder()
        if held is not value or (held is None and type(self.holder) is not types.FunctionType):
            return False  # a dead weak reference also answers None
        return self.content is None or self.content == fingerprint(value)


class Binding(NamedTuple):
    name: str
    seen: _Seen
    version: int
    source: bytes | str | None
    """A packet; or why there can be none; or `None` if the name is inherited (version 0) or deleted."""
    pins: list[Any]
    names: frozenset[str]


class Bindings:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._at_start = {name: _Seen.of(value) for name, value in list(script_globals().items())}
        self._latest: dict[str, Binding] = {}
        self._versions = itertools.count(1)
        self.why_fresh: str | None = None
        """What ruled out a fork, if workers have inherited nothing."""

    def reached_from(self, names: Iterable[str], found: dict[str, Binding | None]) -> None:
        """Add these names and all that they reach to `found`, each after those it needs."""
        path: list[tuple[Binding | None, Iterator[str]]] = [(None, iter(sorted(names)))]
        entered = set(found)
        while path:
            name = next(path[-1][1], None)
            if name is None:
                if binding := path.pop()[0]:
                    found[binding.name] = binding
            elif name not in entered:
                entered.add(name)
                if binding := self._current(name):
                    path.append((binding, iter(sorted(binding.names))))
                else:
                    found[name] = None

    def forget(self) -> None:
        self._at_start.clear()
        self._latest.clear()

    def _current(self, name: str) -> Binding | None:
        value = script_globals().get(name, MISSING)
        latest, at_start = self._latest.get(name), self._at_start.get(name)
        if latest and latest.seen.matches(value):
            return latest
        if value is MISSING and not latest and not at_start:
            return None
        if at_start and at_start.matches(value):
            seen, version = at_start, 0
        else:
            seen, version = _Seen.of(value), next(self._versions)
        binding = self._latest[name] = Binding(name, seen, version, *self._source(value, version))
        self._at_start.pop(name, None)
        return binding

    def _source(self, value: Any, version: int) -> tuple[bytes | str | None, list[Any], frozenset[str]]:
        if value is MISSING or (version == 0 and self.why_fresh is None):
            return None, [], names_reached_by(value)
        try:
            packed = self._codec.pack(value, _INLINE)
        except Exception as error:
            why = (
                "it was set after the pool started"
                if version
                else f"{self.why_fresh}, which ruled out a fork"
            )
            return f"{describe(error)}. Workers have not inherited it, because {why}", [], frozenset()
        return packed.packet, packed.pins, packed.names


def submodules(found: dict[str, Binding | None]) -> list[str]:
    """Modules such as `xml.dom` that code may use as attributes of a package, and so must be imported."""
    attributes = [name for name in found if name.startswith(".")]
    values = [binding.seen.holder() for binding in found.values() if binding]
    modules = [value.__name__ for value in values if type(value) is types.ModuleType]
    packages = len(modules)
    for module in modules:
        modules += [module + attribute for attribute in attributes if module + attribute in sys.modules]
    return modules[packages:]
