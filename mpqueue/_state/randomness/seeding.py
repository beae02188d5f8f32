"""Gives each call under `options(seed=)` random streams that depend only on the seed and the call's number.

A generator's stream also depends on where the call finds it, such as the name of a global, so that two of them
differ. Its own state plays no part: it may be unseeded, and other jobs have drawn from it.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

from ..._codec.values import ATOMS
from ..libraries import generators
from ..libraries.loading import loaded, when_loaded
from ..looking.look import Look
from ..looking.names import Name
from ..reaching.reach import Reach
from ..reaching.variables import Variable, is_librarys

Placed = list[tuple[str, Any]]
"""Generators, each after the name of its place."""

_ODD = 0x4F1BBCDD


def job_seed(seed: int, number: int) -> int:
    """Below 2**31, which every library takes, and different for each number below that."""
    return (_stream(seed, 0, "job") + number * _ODD) % 2**31


class Seeder:
    """Seeds calls that all see the same variables."""

    _awaited: ClassVar[set[str]] = set()
    _seed_late: ClassVar[Callable[[str, Any], None] | None] = None
    """Seeds a module that the running call imports."""

    def __init__(self) -> None:
        self._reached: dict[frozenset[Name], Placed] = {}
        self._contents: dict[Variable, tuple[list[Any], frozenset[Name]]] = {}
        self._function: tuple[Any, Placed, frozenset[Name]] = None, [], frozenset()
        self._undo: dict[Any, Callable[[], object]] = {}

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Afterwards the generators are as they were, or jobs with no seed would repeat each other."""
        outer = Seeder._seed_late
        try:
            yield
        finally:
            Seeder._seed_late = outer
            while self._undo:
                self._undo.popitem()[1]()

    def seed(
        self, seed: int, number: int, fn: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        """Call it inside `restoring`. A generator among the arguments stays as it is."""
        Seeder._seed_late = seed_module = partial(self._seed_module, seed, number)
        for name in generators.MODULES:
            if module := loaded(name):
                seed_module(name, module)
            elif name not in self._awaited:
                self._awaited.add(name)
                when_loaded(name, partial(self._on_import, name))
        if self._function[0] is not fn:
            look = Look(fn, hashing=False)
            self._function = fn, _placed("function", look.generators), look.names()
        _, own, names = self._function
        if kwargs or not ATOMS.issuperset(map(type, args)):
            names |= Look((*args, *kwargs.values()), hashing=False).names()
        if names not in self._reached:
            self._reached[names] = self._reach(names)
        for place, generator in own + self._reached[names]:
            if id(generator) not in self._undo:
                self._undo[id(generator)] = generators.saved(generator)
            generators.fix(generator, _stream(seed, number, place))

    @classmethod
    def _on_import(cls, name: str, module: ModuleType) -> None:
        cls._awaited.discard(name)
        if cls._seed_late:
            cls._seed_late(name, module)

    def _seed_module(self, seed: int, number: int, name: str, module: ModuleType) -> None:
        row = generators.MODULES[name]
        if name not in self._undo:
            self._undo[name] = partial(row.restore, module, row.state(module))
        row.seed(module, _stream(seed, number, name))

    def _reach(self, names: frozenset[Name]) -> Placed:
        """In the order of their places, which decides for a generator that has two."""
        (reach := _Generators(self._contents)).follow(names)
        return sorted(reach.found.items())


class _Generators(Reach):
    def __init__(self, contents: dict[Variable, tuple[list[Any], frozenset[Name]]]) -> None:
        super().__init__()
        self.found: dict[str, Any] = {}
        self._contents = contents

    def visit(self, variable: Variable, value: object, *, opened: bool) -> Iterable[Name]:
        if is_librarys(variable):
            return ()
        if variable not in self._contents:
            look = Look(value, hashing=False)
            self._contents[variable] = look.generators, look.names()
        (owner, name), (found, names) = variable, self._contents[variable]
        home = owner if isinstance(owner, str) else f"{owner.__module__}.{owner.__qualname__}"
        self.found.update(_placed(f"{home}.{name}", found))
        return names


def _placed(holder: str, found: list[Any]) -> Placed:
    return [(f"{holder} {index}", generator) for index, generator in enumerate(found)]


def _stream(seed: int, number: int, place: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {number} {place}".encode()).digest(), "little")
