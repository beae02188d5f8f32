"""What the caller tells a worker of its state. These records travel as plain tuples, by `marshal`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._tuples import NamedTuple

Route = tuple[Any, ...]
"""The path of a variable, with the packet of a class in place of the class."""

Warn = Callable[[str, str], None]
"""Takes a subject, about which there is only ever one warning, and the text."""

# What to do about a variable whose value cannot be had in the worker.
FAIL = 0  # the job's code names it
FAIL_ON_USE = 1  # the job only may reach it
KEEP = 2  # the job's code assigns it, as it does a model that it loads on first use

# What stands in a copy's pickle in place of a part, before the details.
VARIABLE = 0  # the part is the value of another variable
OWN_HANDLE = 1  # it is a handle that the worker has had from its start
ABSENT = 2  # it works only in the caller


class Copy(NamedTuple):
    """The values of one variable, or of several that share a part, as they were at one time."""

    serial: int
    label: str
    routes: tuple[Route, ...]
    packet: bytes | str
    """Their pickle, or why there is none."""
    offer: tuple[Any, ...] | None = None
    """An `Offer`."""
    has_generators: bool = False


class Offer(NamedTuple):
    """For variables that a worker makes itself, as it imports a module. If its own are equal, they serve."""

    digest: bytes
    links: tuple[Route, ...]
    """The variables whose values count in the digest by their places in this tuple."""
    attributes: tuple[str, ...] | None
    """Those of an instance whose attributes are variables of their own."""
    class_name: str
    warning: str
    """For a worker that has to use the copy, or cannot."""


class Binding(NamedTuple):
    number: int
    holder: int
    """These stand for the variable and for its holder."""
    copy: tuple[Any, ...]
    place: int
    """Which of the copy's variables it is."""
    on_failure: int


class Memo(NamedTuple):
    """An attribute that jobs fill. When the stamp changes, what jobs have stored there is out of date."""

    number: int
    route: Route
    copy: tuple[int, int]
    """The serials of the instance and of the attribute. They are 0 for the worker's own."""
    function: str
    stamp: tuple[int, ...]


def is_empty_container(value: Any) -> bool:
    return any(issubclass(type(value), cls) and not cls.__len__(value) for cls in (dict, list, set))


class Variables(NamedTuple):
    """How the variables that a job reaches differ from those that workers started with."""

    bindings: list[tuple[Any, ...]]
    """Each comes after those that it links to."""
    reached: list[int] | None
    """The numbers of the variables that the job reaches, and of the holders that it reaches whole; `None` for all."""
    generators: list[Route]
    """The variables that hold random generators."""
    caches: list[tuple[int, Route, tuple[int, ...]]]
    """Those that hold caches, each with a stamp. When that changes, the caches are out of date."""
    memos: list[tuple[Any, ...]]


class Description(NamedTuple):
    """All that jobs of one scope have in common."""

    surroundings: tuple[bytes | None, list[str], dict[str, str]]
    settings: dict[str, bytes]
    """The rows that differ from what the template started with."""
    variables: bytes
    """The `Variables`, which many scopes have in common."""
    function: bytes | None
    name: str
    map: int
    """The number of the map whose function this is, or 0."""
    open_maps: tuple[int, list[int]]
    """How many maps there have been, and which of them have not ended."""
    census: tuple[int, list[int]]
    """Which of the classes and code objects that were sent the caller still has."""
    released: list[int]
    """The serials of the copies whose originals the caller has lately dropped."""
