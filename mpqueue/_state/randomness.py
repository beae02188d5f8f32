"""Gives each worker random streams of its own, which a seeded script gets again in every run.

A stream is derived from a generator's state, without drawing from it, and from serial numbers. Nothing that varies
between runs, such as a process ID, an address or a hash, goes into it.
"""

from __future__ import annotations

import functools
import os
import random
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .._tuples import NamedTuple
from .libraries import loaded, when_loaded

_lineage: tuple[int, ...] = ()  # In a worker, these are the serials of each pool and worker that led to it.


class Seed(NamedTuple):
    """What the workers of one pool derive their streams from."""

    lineage: tuple[int, ...]
    """Tells apart the pools that jobs make in different workers, whose own serials may be equal."""
    modules: dict[str, int]
    """A digest of each module's generator. They are kept apart because a script may seed only one."""


class _Module(NamedTuple):
    state: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


MODULES = {
    "random": _Module(
        lambda module: module.getstate(),
        lambda module, state: module.setstate(state),
        lambda module, seed: module.seed(seed),
    ),
    "numpy.random": _Module(
        lambda module: module.get_state(legacy=False),
        lambda module, state: module.set_state(state),
        lambda module, seed: _seed_numpy(module, seed),
    ),
    "torch": _Module(
        lambda module: module.default_generator.get_state(),
        lambda module, state: module.default_generator.set_state(state),
        lambda module, seed: module.default_generator.manual_seed(seed % 2**64),
    ),
}
"""The modules whose functions draw from a generator of their own."""


def caller_seed() -> Seed:
    """Taken in the caller when a pool starts."""
    modules = {name: _digest(row.state(module)) for name, row in MODULES.items() if (module := loaded(name))}
    return Seed(_lineage, modules)


def is_generator_class(cls: type) -> bool:
    """Whether objects of the class may be generators. The answer for a class never changes, so it can be cached."""
    if issubclass(cls, random.Random):
        return not issubclass(cls, random.SystemRandom)
    numpy, torch = loaded("numpy.random"), loaded("torch")
    return bool(
        (
            numpy
            and issubclass(cls, (numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence))
        )
        or (torch and issubclass(cls, torch.Generator))
    )


def is_generator(obj: object) -> bool:
    """Whether it is a generator with a state of its own, and not the one behind a module's functions."""
    if not is_generator_class(type(obj)):
        return False
    source, numpy, torch = _source(obj), loaded("numpy.random"), loaded("torch")
    if _is_seed_sequence(obj):  # Its children are each meant for one job, which must get exactly that seed.
        return not source.spawn_key
    return not (
        source is vars(random)["_inst"]
        or (numpy and source is _source(numpy.mtrand._rand))  # noqa: SLF001
        or (torch and source is torch.default_generator)
    )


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

    def _seed_module(self, name: str, module: Any) -> None:
        # Children that a job forks before the import must not all get this seed.
        if os.getpid() == self._pid:
            MODULES[name].seed(module, _digest(self._modules[name], self._serials))

    def derive(self, generators: Iterable[Any]) -> None:
        """Seed, in place, the generators that have arrived together, unless this worker has done so before."""
        new = [generator for generator in generators if not self._is_derived(_source(generator))]
        # Only calls that bring something new count, because the number of the others may depend on timing.
        self._arrivals += bool(new)
        for generator in new:
            source = _source(generator)
            if not self._is_derived(source):
                _reseed(source, (*self._serials, self._arrivals))
                self._remember(source)
            _drop_gaussian(generator)

    def _is_derived(self, source: Any) -> bool:
        key = id(_token(source))
        return key in self._derived or key in self._kept

    def _remember(self, source: Any) -> None:
        token = _token(source)
        try:
            self._derived[id(token)] = token
        except TypeError:
            self._kept[id(token)] = token


def fix(generator: Any, seed: int) -> None:
    """Give it, in place, the stream of that seed."""
    _seed(_source(generator), seed)
    _drop_gaussian(generator)


def saved(generator: Any) -> Callable[[], object]:
    """A function that gives it back the state that it has now."""
    source = _source(generator)
    if isinstance(source, random.Random):
        return functools.partial(_restore, source, source.getstate(), dict(vars(source)))
    if _is_seed_sequence(source):
        return functools.partial(source.__init__, **source.state)
    if _is_bit_generator(source):
        bits, legacy = (
            source.__getstate__(),
            hasattr(generator, "get_state") and generator.get_state(legacy=False),
        )
        return lambda: (source.__setstate__(bits), legacy and generator.set_state(legacy))
    return functools.partial(source.set_state, source.get_state())


def _restore(generator: random.Random, state: Any, attributes: dict[str, Any]) -> None:
    generator.setstate(state)
    vars(generator).update(attributes)


def _drop_gaussian(generator: Any) -> None:
    """A `RandomState` caches one, apart from its source."""
    if (source := _source(generator)) is not generator and hasattr(generator, "set_state"):
        generator.set_state(source.state)


def _source(generator: Any) -> Any:
    """The object that holds the state, which several of NumPy's generators can share."""
    numpy = loaded("numpy.random")
    if numpy and isinstance(generator, numpy.Generator | numpy.RandomState):
        return generator._bit_generator  # noqa: SLF001
    return generator


def _is_bit_generator(source: Any) -> bool:
    numpy = loaded("numpy.random")
    return bool(numpy and isinstance(source, numpy.BitGenerator))


def _is_seed_sequence(source: Any) -> bool:
    numpy = loaded("numpy.random")
    return bool(numpy and isinstance(source, numpy.SeedSequence))


def _token(source: Any) -> Any:
    """An object that lives as long as the source. NumPy's allow no weak reference, but their parts do."""
    if _is_seed_sequence(source):
        return source.pool
    return source.lock if _is_bit_generator(source) else source


def _reseed(source: Any, serials: tuple[int, ...]) -> None:
    if isinstance(source, random.Random):
        # A subclass with an algorithm of its own may keep its state in attributes that `getstate` leaves out.
        own = {name: value for name, value in vars(source).items() if type(value) in (int, float, str, bytes)}
        _seed(source, _digest(source.getstate(), own, serials))
    elif _is_seed_sequence(source):
        # It gives the same seed as before, and only numbers its children from elsewhere.
        source.__init__(**source.state | {"n_children_spawned": _digest(source.state, serials) % 2**31})
    else:
        _seed(source, _digest(source.state if _is_bit_generator(source) else source.get_state(), serials))


def _seed(source: Any, seed: int) -> None:
    if isinstance(source, random.Random):
        source.seed(seed)
        source.gauss_next = None  # type: ignore[attr-defined]
    elif _is_seed_sequence(source):
        source.__init__(seed, pool_size=source.pool_size)
    elif _is_bit_generator(source):
        # `spawn` makes children from the seed sequence and not from the state, so both are replaced.
        sequence = loaded("numpy.random").SeedSequence(seed)
        source.__setstate__(type(source)(sequence).__getstate__())
        if source._seed_seq is not sequence:  # Before NumPy 2, only the constructor sets it.  # noqa: SLF001
            source.__init__(sequence)
    else:
        source.manual_seed(seed % 2**64)


def _seed_numpy(module: Any, seed: int) -> None:
    module.seed([seed >> shift & 0xFFFFFFFF for shift in range(0, 256, 32)])
    # With a bit generator other than the default, `seed` keeps the cached gaussian.
    hidden = module.mtrand._rand  # noqa: SLF001
    if type(hidden._bit_generator) is not module.MT19937:  # noqa: SLF001
        hidden.set_state(hidden._bit_generator.state)  # noqa: SLF001


def _digest(*parts: Any) -> int:
    """256 bits that depend on all of the parts. `Random` puts a seed that is text through SHA-512."""
    return random.Random(repr([_plain(part) for part in parts])).getrandbits(256)


def _plain(state: Any) -> Any:
    """The state with lists for its arrays, whose `repr` is abridged and depends on print options."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
