"""The modules and classes that have variables: how a worker finds each, and which variable holds an object."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from .._codec import modules, naming
from .._codec.caller import CallerCodec
from .._codec.values import ATOMS, NUMBERS
from .._tuples import NamedTuple
from .kinds import attributes_of
from .wire import Origin, Owner, is_variable

Variable = tuple[str | type, str]
"""A module's name or a class, and a name in it."""

_SHORT = 4096


class _Listing(NamedTuple):
    """A module's globals. It holds only their addresses, so as to keep none alive."""

    names: list[str]
    addresses: list[int]
    variables: dict[int, Variable]


class Owners:
    def __init__(self, codec: CallerCodec) -> None:
        self._codec = codec
        self._classes: OrderedDict[type, tuple[bytes, object]] = OrderedDict()  # the last used is last
        self._listings: dict[str, _Listing] = {}
        self._globals: dict[int, Variable] | None = None
        self._bound: set[Variable] = set()

    def reference(self, owner: str | type) -> tuple[Owner, object]:
        """With its pins. It is empty for a class that cannot be sent; whatever holds that class says why."""
        if isinstance(owner, str):
            if owner not in self._codec.inherited_modules and modules.is_users(owner):
                self._codec.imported_classes(owner)  # Workers are about to import it as it is now.
            return owner, None
        if (known := self._classes.get(owner)) is None:
            try:
                known = self._codec.pack(owner, _SHORT)[:2]
            except Exception:
                known = b"", None
            self._classes[owner] = known
        self._classes.move_to_end(owner)
        return known

    def origin_of(self, value: Any, variable: Variable) -> Origin | None:
        """Where a worker makes a twin of the object, as it imports a module or defines a class."""
        if type(value) in NUMBERS or (type(value) in ATOMS and len(value) < _SHORT):
            return None
        for owner, name in self._index().get(id(value), variable), variable:
            made = owner != "__main__" and owner not in self._codec.inherited_modules
            if made and id(owner) not in self._codec.inherited and (owner, name) not in self._bound:
                return self.reference(owner)[0], name
        return None

    def note_bound(self, variable: Variable) -> None:
        """Any later value of the variable is one that the caller has put there."""
        self._bound.add(variable)

    def globals_among(self, objects: Mapping[int, Any]) -> list[tuple[Any, Variable]]:
        """`objects` are by address."""
        index = self._index()
        return sorted(
            ((objects[each], index[each]) for each in index.keys() & objects.keys()), key=lambda pair: pair[1]
        )

    def look_again(self) -> None:
        """The user's code may have run since the globals were last listed."""
        self._globals = None

    def sweep(self, recent: int) -> None:
        """Let go of the classes that have no name, such as those that each call of a function defines."""
        for cls in [cls for cls in reversed(self._classes) if not naming.is_named(cls)][recent:]:
            del self._classes[cls]
        self._bound = {each for each in self._bound if self.knows(each[0])}

    def knows(self, owner: str | type) -> bool:
        return isinstance(owner, str) or owner in self._classes

    def _index(self) -> dict[int, Variable]:
        if self._globals is None:
            index: dict[int, Variable] = {}
            for module in "__main__", *reversed(modules.own_files()):  # The first definition wins.
                index.update(self._globals_of(module))
            self._globals = index
        return self._globals

    def _globals_of(self, module: str) -> dict[int, Variable]:
        namespace = dict(namespace_of(module))
        names, addresses = list(namespace), list(map(id, namespace.values()))
        listing = self._listings.get(module)
        if listing is None or listing.addresses != addresses or listing.names != names:
            variables: dict[int, Variable] = {
                id(value): (module, name)
                for name, value in reversed(namespace.items())
                if type(value) not in ATOMS and is_variable(name, value)
            }
            listing = self._listings[module] = _Listing(names, addresses, variables)
        return listing.variables


def namespace_of(owner: str | type) -> Mapping[str, Any]:
    return vars(owner) if isinstance(owner, type) else attributes_of(sys.modules.get(owner))


def label_of(variable: Variable) -> str:
    owner, name = variable
    if isinstance(owner, type):
        return f"the class attribute '{owner.__qualname__}.{name}'"
    return f"the global {name!r}" if owner == "__main__" else f"the global '{owner}.{name}'"
