"""Gives each worker random streams of its own, which a seeded script gets again in every run.

A stream is derived from a generator's state, without drawing from it, and from serial numbers. Nothing that varies
between runs, such as a process ID, an address or a hash, goes into it.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ..._tuples import NamedTuple
from ..libraries.generators import MODULES, digest_of, drop_gaussian, reseed, source_of, token_of
from ..libraries.loading import loaded, when_loaded

_lineage: tuple[int, ...] = ()  # In a worker, these are the serials of each pool and worker that led to it.


class Seed(NamedTuple):
    """What the workers of one pool derive their streams from."""

    lineage: tuple[int, ...]
    """Tells apart the pools that jobs make in different workers, whose own serials may be equal."""
    modules: dict[str, int]
    """A digest of each module's generator. They are kept apart because a script may seed only one."""


def caller_seed() -> Seed:
    """Taken in the caller when a pool starts."""
    modules = {
        name: digest_of(row.state(module)) for name, row in MODULES.items() if (module := loaded(name))
    }
    return Seed(_lineage, modules)


class Streams:
    """The streams of one worker. It is made in that worker, with the serials of its pool and of its process."""

    def __init__(self, seed: Seed, pool: int, worker: int) -> None:
        global _lineage
        self._serials = _lineage = (*seed.lineage, pool, worker)
        self._modules = seed.modules
        self._pid = os.getpid()
        self._arrivals = 0
        self._derived: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._kept: dict[int, Any] = {}  # These were derived too, but allow no weak reference.

    def seed_modules(self) -> None:
        """Seed the generator of each module that the caller had: now, or when this worker imports it."""
        for name in MODULES:
            if name in self._modules:
                when_loaded(name, functools.partial(self._seed_module, name))
            elif module := loaded(name):  # The template imported it, so all workers have the same state.
                MODULES[name].seed(module, int.from_bytes(os.urandom(32), "little"))

    def _seed_module(self, name: str, module: ModuleType) -> None:
        # Children that a job forks before the import must not all get this seed.
        if os.getpid() == self._pid:
            MODULES[name].seed(module, digest_of(self._modules[name], self._serials))

    def derive(self, generators: Iterable[Any]) -> None:
        """Seed, in place, the generators that have arrived together, unless this worker has done so before."""
        new = [generator for generator in generators if not self._is_derived(source_of(generator))]
        # Only calls that bring something new count, because the number of the others may depend on timing.
        self._arrivals += bool(new)
        for generator in new:
            source = source_of(generator)
            if not self._is_derived(source):
                reseed(source, (*self._serials, self._arrivals))
                self._remember(source)
            drop_gaussian(generator)

    def _is_derived(self, source: object) -> bool:
        key = id(token_of(source))
        return key in self._derived or key in self._kept

    def _remember(self, source: object) -> None:
        token = token_of(source)
        try:
            self._derived[id(token)] = token
        except TypeError:
            self._kept[id(token)] = token
