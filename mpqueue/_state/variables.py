"""Which variables a job can reach, and what each is bound to.

A variable is a name in the script, in one of the user's modules, or in one of the user's classes; or a public name
of a library's module that the user's code spells out, such as `Image.MAX_IMAGE_PIXELS`.
"""

from __future__ import annotations

import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from .._codec import modules, naming
from .._codec.caller import CallerCodec
from .._codec.values import ATOMS
from .._tuples import NamedTuple
from .kinds import package_of
from .names import ANY_MODULE, ASSIGNS, SUBCLASSES, Name, in_order
from .owners import Owners, Variable, label_of, namespace_of
from .pacing import Pacer
from .versions import Versions, Watch
from .wire import MISSING, Owner, Version, Warn, is_variable

# How a job reaches a variable.
NAMED = 0  # its code spells the name out
POSSIBLE = 1  # through a class, any of whose methods may be called
GUESSED = 2  # through a module that it may look names up in, as by `globals()` or `getattr`

_MOST_GUESSED_EDITS = 3
_MOST_RELEASED = 64
_TOO_COSTLY = "it is large and keeps changing, so it is sent only to jobs whose code spells out its name"


class Binding(NamedTuple):
    """What workers are told of one variable. It does not keep the caller's value alive."""

    owner: Owner
    serial: int
    first: bool
    version: tuple[Any, ...] | bool
    names: tuple[Name, ...]
    has_cache: bool
    pins: object


class Seen(NamedTuple):
    binding: Binding
    value: Any
    watch: Watch | None


class Reach:
    """All that some names lead to."""

    def __init__(self, roots: frozenset[Name]) -> None:
        self.roots = roots
        self.names: set[Name] = set()
        self.bindings: dict[Variable, tuple[Binding, int]] = {}
        """Nearest first, each with how it is reached."""
        self.complete: list[Owner] = []
        """The owners all of whose variables are reached."""
        self.sizes: list[tuple[Sized, int]] = []
        """Their namespaces, and any lists of subclasses, with how many entries each has."""
        self.seen: dict[Variable, Seen] = {}
        self.uses_libraries = False


class Variables:
    def __init__(self, codec: CallerCodec, pacer: Pacer, warn: Warn) -> None:
        self._owners = Owners(codec)
        self.versions = Versions(codec, pacer, warn, self._owners)
        self._seen: dict[Variable, Seen] = {}
        self._met: dict[Variable, Watch] = {}  # keeps a version until a reach has bound its variable
        self._replaced: set[Variable] = set()
        self._serials = itertools.count(1)
        self.released: deque[tuple[Owner, str, int]] = deque(maxlen=_MOST_RELEASED)

    def reach(self, names: Iterable[Name], possible: Iterable[Name], known: Mapping[Variable, Any]) -> Reach:
        """Bring all that the names lead to up to date, apart from the `known` bindings of an earlier reach."""
        self._owners.look_again()
        reach = Reach(frozenset(names))
        queues = deque(in_order(reach.roots)), deque(in_order(possible)), deque[Name]()
        while (grade := next((grade for grade, queue in enumerate(queues) if queue), None)) is not None:
            name = queues[grade].popleft()
            if name in reach.names:
                continue
            reach.names.add(name)
            if isinstance(name, type):
                queues[max(grade, POSSIBLE)].extend(self._parts_of_class(name, reach))
            elif name == SUBCLASSES:
                classes = in_order(each for each in reach.names if isinstance(each, type))
                queues[POSSIBLE].extend(each for cls in classes for each in _subclasses(cls, reach))
            elif name == ANY_MODULE:
                queues[GUESSED].extend((module,) for module in modules.own_files())
            elif len(name) == 1:
                queues[GUESSED].extend(self._parts_of_module(name[0], reach))
            elif name[0] != ASSIGNS:
                queues[grade].extend(self._follow(name, grade, reach, known))
        return reach

    def watch_of(self, value: Any, variable: tuple[str, str]) -> Watch | None:
        """For a function or sentinel that is met in a pickle. `None` asks for a copy."""
        if self.versions.is_packing(value):
            return None
        if not self.versions.busy:
            self._owners.look_again()
        self._met[variable] = self.versions.current(value, variable, force=True)
        return self._met[variable]

    def sweep(self, recent: int) -> None:
        """Let go of the values that variables no longer have, and of all but so many classes that have no name."""
        self._met = {}
        self._owners.sweep(recent)
        for (owner, name), seen in list(self._seen.items()):
            if not self._owners.knows(owner):
                del self._seen[owner, name]
            elif namespace_of(owner).get(name, MISSING) is not seen.value:
                if seen.watch and (seen.watch.paced or seen.watch.pins or isinstance(seen.value, type)):
                    self.released.append((seen.binding.owner, name, seen.binding.serial))
                self._seen[owner, name] = Seen(seen.binding._replace(names=(), pins=None), object(), None)

    def take_replaced(self) -> set[Variable]:
        """Those that have got a new binding since the last call."""
        replaced, self._replaced = self._replaced, set()
        return replaced

    def _parts_of_class(self, cls: type, reach: Reach) -> Iterator[Any]:
        if owner := self._owners.reference(cls)[0]:
            yield from _all_of(cls, owner, reach)
        if SUBCLASSES in reach.names:
            yield from _subclasses(cls, reach)
        for relative in *cls.__bases__, type(cls):
            if modules.is_users(relative.__module__):
                yield relative
            elif package_of(relative) != "builtins":
                reach.uses_libraries = True

    def _parts_of_module(self, module: str, reach: Reach) -> Iterator[Name]:
        if modules.is_users(module):
            yield from _all_of(module, module, reach)
        elif module in sys.modules:
            reach.uses_libraries = True

    def _follow(
        self, path: tuple[Any, ...], grade: int, reach: Reach, known: Mapping[Variable, Any]
    ) -> Iterator[Any]:
        """Bind each variable along the path, and yield what its end leads to."""
        owner, *attributes = path
        if not isinstance(owner, type) and not modules.is_users(owner):  # an import inside a function
            reach.uses_libraries |= owner in sys.modules
            return
        for rest, name in zip(reversed(range(len(attributes))), attributes, strict=True):
            own = isinstance(owner, type) or modules.is_users(owner)
            value = namespace_of(owner).get(name, MISSING)
            module = naming.name_of_module(value)
            if not own and (owner == "sys" or (name.startswith("_") and not module)):
                return
            if own and name == "__dict__":
                yield (owner,)
                return
            if (owner, name) not in reach.bindings:
                if (owner, name) in known:
                    binding = known[owner, name][0]
                else:
                    seen = reach.seen[owner, name] = self._bind((owner, name), value, own, grade)
                    binding = seen.binding
                reach.bindings[owner, name] = binding, grade
            if own and value is MISSING and "__getattr__" in namespace_of(owner):
                yield owner, "__getattr__"
            if not (module and rest):
                yield from reach.bindings[owner, name][0].names
                if own and rest and self._has_variable(value, attributes[-rest]):
                    yield value, attributes[-rest]
                return
            owner = module

    def _bind(self, variable: Variable, value: Any, own: bool, grade: int) -> Seen:
        old = self._seen.get(variable)
        kept = old if old and old.value is value else None
        first = old is None or (not own and old.value is MISSING)
        owner, pins = self._owners.reference(variable[0])
        if value is MISSING or (not own and (not kept.watch if kept else first and self._is_stock(value))):
            if kept:
                return kept
            watch, binding = None, Binding(owner, next(self._serials), first, not own, (), False, pins)
        elif grade == GUESSED and (costly := self.versions.known(value)) and _keeps_changing(costly):
            refusal = Version(0, label_of(variable), None, None, _TOO_COSTLY, (), "", False)
            return Seen(Binding(owner, 0, False, tuple(refusal), (), False, pins), value, None)
        else:
            watch = self.versions.current(value, variable)
            if kept and kept.watch is watch:
                return kept
            names, has_cache = in_order(watch.names), bool(watch.snapshot.caches)
            binding = Binding(
                owner, next(self._serials), first, watch.version, names, has_cache, (watch.pins, pins)
            )
            if kept and kept.binding.version is watch.version:  # its edit could not be sent
                binding = kept.binding._replace(names=names)
        self._seen[variable] = seen = Seen(binding, value, watch)
        self._owners.note_bound(variable)
        if old:
            self._replaced.add(variable)
        return seen

    def _has_variable(self, cls: Any, name: str) -> bool:
        is_own_class = issubclass(type(cls), type) and modules.is_users(cls.__module__)
        return (
            is_own_class
            and name in vars(cls)
            and is_variable(name, vars(cls)[name])
            and bool(self._owners.reference(cls)[0])
        )

    def _is_stock(self, value: Any) -> bool:
        """Whether a library's variable, seen for the first time, can be taken for what the library made it."""
        if self.versions.before_fork:
            return True
        patch = package_of(type(value)) == "unittest" or (
            type(value) is types.FunctionType and modules.is_users(value.__globals__.get("__name__", ""))
        )
        return not (type(value) in ATOMS or naming.name_of_module(value) or patch)


def _all_of(owner: str | type, reference: Owner, reach: Reach) -> Iterator[Any]:
    entries = list(namespace_of(owner).items())
    reach.complete.append(reference)
    reach.sizes.append((namespace_of(owner), len(entries)))
    return ((owner, name) for name, value in entries if is_variable(name, value))


class _Subclasses:
    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __len__(self) -> int:
        return len(type.__subclasses__(self._cls))


def _subclasses(cls: Any, reach: Reach) -> list[type]:
    """The last first, since a worker loads what was reached last before the rest."""
    children: list[type] = type.__subclasses__(cls)
    reach.sizes.append((_Subclasses(cls), len(children)))
    return [child for child in reversed(children) if modules.is_users(child.__module__)]


def _keeps_changing(watch: Watch) -> bool:
    """As a list of results does. To send it anew with each job would take quadratic time."""
    return watch.paced is not None and watch.edits >= _MOST_GUESSED_EDITS
