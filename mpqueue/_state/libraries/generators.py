"""The random generators of Python, NumPy and PyTorch: how to tell one, and how to read and set its state."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from ..._codec.naming import is_hidden_generator
from ..._tuples import NamedTuple
from ..holdings import Held
from .loading import loaded


class _ModuleGenerator(NamedTuple):
    state: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


MODULES = {
    "random": _ModuleGenerator(
        lambda module: module.getstate(),
        lambda module, state: module.setstate(state),
        lambda module, seed: module.seed(seed),
    ),
    "numpy.random": _ModuleGenerator(
        lambda module: module.get_state(legacy=False),
        lambda module, state: module.set_state(state),
        lambda module, seed: _seed_numpy(module, seed),
    ),
    "torch": _ModuleGenerator(
        lambda module: module.default_generator.get_state(),
        lambda module, state: module.default_generator.set_state(state),
        lambda module, seed: module.default_generator.manual_seed(seed % 2**64),
    ),
}
"""The modules whose functions draw from a generator of their own."""


def is_generator_class(cls: type) -> bool:
    """Whether objects of the class may be generators. The answer for a class never changes, so it can be cached."""
    if issubclass(cls, random.Random):
        return not issubclass(cls, random.SystemRandom)
    numpy, torch = loaded("numpy.random"), loaded("torch")
    if numpy and issubclass(
        cls, (numpy.Generator, numpy.RandomState, numpy.BitGenerator, numpy.SeedSequence)
    ):
        return True
    return bool(torch and issubclass(cls, torch.Generator))


def is_generator(obj: object) -> bool:
    """Whether it is a generator with a state of its own, and not the one behind a module's functions."""
    if not is_generator_class(type(obj)):
        return False
    source, torch = source_of(obj), loaded("torch")
    # Its children are each meant for one job, which must get exactly that seed.
    if _is_numpys(obj, "SeedSequence"):
        return not source.spawn_key
    return not (
        is_hidden_generator(source)
        or source is source_of(_hidden_in_numpy())
        or (torch and source is torch.default_generator)
    )


def _hidden_in_numpy() -> Any:
    return getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)


def generators_among(held: Iterable[Held]) -> list[Any]:
    objects = [each.obj for each in held]
    classes = {id(type(each)): type(each) for each in objects}
    wanted = {address for address, cls in classes.items() if is_generator_class(cls)}
    return [each for each in objects if id(type(each)) in wanted and is_generator(each)] if wanted else []


def fix(generator: object, seed: int) -> None:
    """Give it, in place, the stream of that seed."""
    _seed(source_of(generator), seed)
    drop_gaussian(generator)


def saved(generator: Any) -> Callable[[], object]:
    """A function that gives it back the state that it has now."""
    source = source_of(generator)
    if isinstance(source, random.Random):
        return functools.partial(_restore, source, source.getstate(), dict(vars(source)))
    if _is_numpys(source, "SeedSequence"):
        return functools.partial(source.__init__, **source.state)
    if _is_numpys(source, "BitGenerator"):
        bits = source.__getstate__()
        legacy = hasattr(generator, "get_state") and generator.get_state(legacy=False)
        return lambda: (source.__setstate__(bits), legacy and generator.set_state(legacy))
    return functools.partial(source.set_state, source.get_state())


def _restore(generator: random.Random, state: Any, attributes: dict[str, Any]) -> None:
    generator.setstate(state)
    vars(generator).update(attributes)


def drop_gaussian(generator: object) -> None:
    """A `RandomState` draws normal numbers in pairs, and keeps the second outside its source."""
    if (source := source_of(generator)) is not generator and hasattr(generator, "set_state"):
        generator.set_state(source.state)


def source_of(generator: Any) -> Any:
    """The object that holds the state, which several of NumPy's generators can share."""
    if _is_numpys(generator, "Generator"):
        return generator.bit_generator
    return (
        getattr(generator, "_bit_generator", generator) if _is_numpys(generator, "RandomState") else generator
    )


def _is_numpys(obj: object, cls: str) -> bool:
    numpy = loaded("numpy.random")
    return bool(numpy and isinstance(obj, getattr(numpy, cls)))


def token_of(source: Any) -> Any:
    """An object that lives as long as the source. NumPy's allow no weak reference, but their parts do."""
    if _is_numpys(source, "SeedSequence"):
        return source.pool
    return source.lock if _is_numpys(source, "BitGenerator") else source


def reseed(source: Any, serials: tuple[int, ...]) -> None:
    if isinstance(source, random.Random):
        # A subclass with an algorithm of its own may keep its state in attributes that `getstate` leaves out.
        own = {name: value for name, value in vars(source).items() if type(value) in (int, float, str, bytes)}
        _seed(source, digest_of(source.getstate(), own, serials))
    elif _is_numpys(source, "SeedSequence"):
        # It gives the same seed as before, and only numbers its children from elsewhere.
        source.__init__(**source.state | {"n_children_spawned": digest_of(source.state, serials) % 2**31})
    else:
        _seed(
            source,
            digest_of(source.state if _is_numpys(source, "BitGenerator") else source.get_state(), serials),
        )


def _seed(source: Any, seed: int) -> None:
    if isinstance(source, random.Random):
        source.seed(seed)
        source.gauss_next = None  # type: ignore[attr-defined]
    elif _is_numpys(source, "SeedSequence"):
        source.__init__(seed, pool_size=source.pool_size)
    elif _is_numpys(source, "BitGenerator"):
        # `spawn` makes children from the seed sequence and not from the state, so both are replaced.
        sequence = loaded("numpy.random").SeedSequence(seed)
        source.__setstate__(type(source)(sequence).__getstate__())
        if getattr(source, "seed_seq", None) is not sequence:  # Before NumPy 2, only the constructor sets it.
            source.__init__(sequence)
    elif hasattr(source, "manual_seed"):
        source.manual_seed(seed % 2**64)
    else:  # It is a `RandomState` that does not tell its source.
        source.seed(_words_of(seed))


def _words_of(seed: int) -> list[int]:
    return [seed >> shift & 0xFFFFFFFF for shift in range(0, 256, 32)]


def _seed_numpy(module: ModuleType, seed: int) -> None:
    module.seed(_words_of(seed))
    # With a bit generator other than the default, `seed` keeps the cached gaussian.
    if type(source_of(hidden := _hidden_in_numpy())) is not module.MT19937:
        drop_gaussian(hidden)


def digest_of(*parts: Any) -> int:
    """256 bits that depend on all of the parts. `Random` puts a seed that is text through SHA-512."""
    return random.Random(repr([_plain(part) for part in parts])).getrandbits(256)


def _plain(state: object) -> Any:
    """The state with lists for its arrays, whose `repr` is abridged and depends on print options."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
