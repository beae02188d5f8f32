"""What the caller tells a worker of its state. These records travel as plain tuples, by `marshal`."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from .._tuples import NamedTuple

MISSING: Any = object()
"""The value of a variable that does not exist."""

Owner = str | bytes
"""What has variables: a module by its name, or a class by its packet."""
Origin = int | tuple[Owner, str]
"""Where a worker has an object of its own: at that address by fork, or in that variable by import."""

Warn = Callable[[str, str], None]
"""Takes a subject, about which there is only ever one warning, and the text."""

# What to do about a variable whose value cannot be had in the worker.
FAIL = 0  # the job's code names it
FAIL_ON_USE = 1  # the job only may reach it
KEEP = 2  # the job's code assigns it, as it does a model that it loads on first use

_LABELS = {
    "__cached__",
    "__doc__",
    "__file__",
    "__module__",
    "__name__",
    "__package__",
    "__qualname__",
    "__slots__",
}


class Version(NamedTuple):
    """An object of the caller's, with the contents that it had at one time."""

    token: int
    label: str
    origin: Origin | None
    digest: bytes | None
    """If the worker's own object has this digest, it serves."""
    packet: bytes | str | None
    """A copy; or why there is none; or `None` if the worker's own object is known to serve."""
    linked: tuple[Any, ...]
    """The versions of its parts that are globals too. The packet has their indexes in place of copies."""
    class_name: str
    has_generators: bool


class Assignment(NamedTuple):
    owner: Owner
    name: str
    serial: int
    first: bool
    """Whether the caller has known no other value of this variable."""
    version: tuple[Any, ...] | bool
    """Or False if there is no such variable, or True if the worker's own value serves."""
    on_failure: int


class Description(NamedTuple):
    """All that jobs of one scope have in common."""

    surroundings: tuple[bytes | None, list[str], dict[str, str]]
    settings: dict[str, bytes]
    """The rows that differ from what the template started with."""
    assignments: list[tuple[Any, ...]]
    """Each after those that loading it is likely to need."""
    complete: list[Owner]
    """The owners all of whose variables are listed, so that any other has been deleted."""
    caches: list[tuple[int, list[int]]]
    """For each assignment with a cached function in it, the assignments that its results may depend on."""
    function: bytes | None
    name: str
    map: int
    """The number of the map whose function this is, or 0."""
    open_maps: tuple[int, list[int]]
    """How many maps there have been, and which of them have not ended."""
    census: tuple[int, list[int]]
    """Which of the classes and code objects that were sent the caller still has."""
    released: list[tuple[Owner, str, int]]
    """The variables that have lately lost the value which workers were given, each with the serial of that."""


def is_variable(name: object, value: object) -> bool:
    """Whether an entry of a module or class is the user's, and not Python's bookkeeping."""
    if type(name) is not str or name.startswith(("_abc_", "__annotate")):
        return False
    if name.startswith("_") and name.endswith("_") and name != "_":
        if type(value) is str:
            return name not in _LABELS
        return type(value) in (types.FunctionType, classmethod, staticmethod, property)
    return True


def unsent(label: str, why: str) -> tuple[str, str]:
    """The arguments of a `Warn`."""
    return (
        f"edit of {label}",
        f"jobs do not see the caller's edits of {label}, which cannot be pickled: {why}",
    )
