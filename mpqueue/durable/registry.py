"""The tasks that a queue knows by name."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .settings import check_text
from .store import SHELL


class Definition(NamedTuple):
    function: Callable[..., Any]
    task: Callable[..., Any]
    """What workers call. It may have replaced `function` in its module, so only it can be sent by name."""
    settings: Mapping[str, Any]
    """Those that the task sets for itself. The others are the queue's."""
    source: str
    """A checksum of the function's file as it was at the registration. It is empty if there is none."""


class Registry:
    def __init__(self) -> None:
        self.definitions: dict[str, Definition] = {}
        """Only this class writes it."""
        self.version = 0
        """Rises with each registration, which tells a runner to read `definitions` again."""

    def add(self, name: str, definition: Definition) -> None:
        """Defining the same function again, as in a notebook, replaces its task. Another function may not."""
        earlier = self.definitions.get(name)
        if earlier is not None and _origin(earlier.function) != _origin(definition.function):
            raise ValueError(f"the name {name!r} is taken by {_origin(earlier.function)}; choose another")
        self.definitions[name] = definition
        self.version += 1

    def describe_argument(self, name: str, key: int | str) -> str:
        """Name a positional or keyword argument of a task for an error message."""
        if isinstance(key, str):
            return f"argument {key!r}"
        function = self.definitions[name].function if name in self.definitions else None
        code = None if function is None else getattr(inspect.unwrap(function), "__code__", None)
        names = () if code is None else code.co_varnames[inspect.ismethod(function) : code.co_argcount]
        return f"argument {key + 1}" + (f" ({names[key]!r})" if key < len(names) else "")


def check_name(name: object) -> None:
    if check_text("a task's name", name) == SHELL:
        raise ValueError(f"the name {SHELL!r} is kept for jobs that are pushed from the shell")


def _origin(function: Callable[..., Any]) -> str:
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", type(function).__name__)
    return f"{getattr(function, '__module__', '')}.{name}"


def source_of(function: Callable[..., Any]) -> str:
    """Unlike a basis, it is the same in all processes that have loaded the file, on any machine and Python."""
    try:
        with open(inspect.getfile(inspect.unwrap(function)), "rb") as file:
            return f"{zlib.crc32(b' '.join(file.read().splitlines())):08x}"
    except (OSError, TypeError):
        return ""
