"""A scope is all that jobs have in common: their surroundings, the caller's settings, the values of the variables
that they reach, and the function if it has no state of its own. It is stored once, and reused while it is true.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._codec.values import Packed
from .._tuples import NamedTuple
from .attributes import MISSING
from .following.view import VariableView
from .reaching.variables import namespace_at
from .surroundings import Surroundings


class Context(NamedTuple):
    """What a scope takes from the caller's process as a whole."""

    surroundings: tuple[bytes | None, list[str], dict[str, str]]
    settings: object
    rows: dict[str, Packed]


class Scope:
    def __init__(
        self, block: Any, view: VariableView, context: Context, function: Packed | None, name: str, map: int
    ) -> None:
        self.key: bytes = block.reference
        self.view, self.context, self.function, self.name, self.map = view, context, function, name, map
        self.paced = [] if map else view.paced
        self.is_as_forked = False
        """For a map: whether its items are to see the program as it was when the workers started."""
        self._block = block


class Guard:
    """Tells whether a view and a context are still true. It runs at each `submit`, so it is laid out for speed."""

    scope: Scope
    """The one that was made of them, unless it was a map's."""

    def __init__(
        self,
        view: VariableView,
        context: Context,
        surroundings: Surroundings,
        settings: Callable[[], object] | None,
    ) -> None:
        """`settings` is `None` if they are not followed."""
        self.view, self.context = view, context
        self.is_inert = False
        """Whether its function names nothing, so that only through an argument can it meet a setting."""
        self._holders, self._sizes = view.holders, view.sizes
        self._surroundings, self._settings = surroundings, settings
        self._surroundings_then, self._settings_then, _ = context

    def holds(self, only_atoms: bool) -> bool:
        """`only_atoms` is said of the job's arguments."""
        for namespace, path, entries in self._holders:
            if namespace is None:
                namespace = namespace_at(path)
            for name, address, check in entries:
                value = namespace.get(name, MISSING)
                if id(value) != address or (check is not None and not check(value)):
                    return False
        for listing, size in self._sizes:
            if len(listing()) != size:
                return False
        sees_settings = not (only_atoms and self.is_inert)
        if sees_settings and self._settings is not None and self._settings() is not self._settings_then:
            return False
        return self._surroundings.now() is self._surroundings_then
