"""Follows the names in the user's code to the variables and modules that they stand for."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from .._codec import modules, naming
from .._codec.values import ATOMS
from .._state.holdings import subclasses_of
from .._state.names import ANY_MODULE, ASSIGNS, SUBCLASSES, Name, in_order, names_in
from .._state.owners import Variable, label_of, namespace_of
from .._state.wire import MISSING, is_variable
from .._tuples import NamedTuple


class Found(NamedTuple):
    label: str
    value: Any
    variable: Variable | None = None
    """The user's variable that has the value, if there is one."""


def follow(names: set[Name]) -> Iterator[Found | type]:
    """The classes and values that the names lead to. The caller adds to them those that it finds in the values."""
    followed: set[Name] = set()
    sources: set[str] = set()
    while pending := names - followed:
        followed |= pending
        for name in in_order(pending):
            yield from _follow(name, names, sources)
        if SUBCLASSES in names:
            children = [child for each in names if isinstance(each, type) for child in subclasses_of(each)]
            names.update(child for child in children if modules.is_users(child.__module__))


def is_assigned(variable: Variable, names: set[Name]) -> bool:
    """Whether the code that has these names assigns to the variable."""
    return (ASSIGNS, variable[1]) in names


def has_value(variable: Variable, value: object) -> bool:
    return namespace_of(variable[0]).get(variable[1]) is value


def _follow(name: Name, names: set[Name], sources: set[str]) -> Iterator[Found | type]:
    if isinstance(name, type):
        yield name
        entries = [(key, value) for key, value in list(vars(name).items()) if is_variable(key, value)]
        yield from (Found(label_of((name, key)), value, (name, key)) for key, value in entries)
    elif name == ANY_MODULE:
        names.update((module,) for module in modules.own_files())
    elif name == SUBCLASSES or name[0] == ASSIGNS:
        pass
    elif name[0] not in sys.modules:
        yield from _follow_import(name[0], names, sources)
    elif len(name) == 1 and modules.is_users(name[0]):
        variables = list(namespace_of(name[0]).items())
        names.update((name[0], key) for key, value in variables if is_variable(key, value))
    else:
        yield from _follow_path(name, names)


def _follow_path(path: tuple[str, ...], names: set[Name]) -> Iterator[Found]:
    """Go through modules to the variable at which the path ends."""
    owner, *attributes = path
    for rest, name in zip(reversed(range(len(attributes))), attributes, strict=True):
        namespace, own = namespace_of(owner), modules.is_users(owner)
        value = namespace.get(name, MISSING)
        if own and name == "__dict__":
            names.add((owner,))
        elif own and value is MISSING and "__getattr__" in namespace:
            names.add((owner, "__getattr__"))
        elif own and value is not MISSING and name != "__file__":
            label, module = label_of((owner, name)), naming.name_of_module(value)
            yield Found(label, module) if module and rest else Found(label, value, (owner, name))
        elif (owner, name) == ("sys", "argv"):
            yield Found("the command line", sys.argv[1:])
        elif not own and _is_setting(owner, name, value):
            yield Found(label_of((owner, name)), value)
        if (inner := naming.name_of_module(value)) is None:
            return
        owner = inner


def _follow_import(module: str, names: set[Name], sources: set[str]) -> Iterator[Found]:
    """A module of the user's that only workers load counts by its source."""
    for name, file in _own_sources(module):
        code = None
        if name not in sources:
            sources.add(name)
            with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
                code = compile(source.read(), file, "exec", dont_inherit=True)
        if code:
            yield Found(f"the module {name!r}", code)
            names |= names_in(code, name, name if file.endswith("__init__.py") else name.rpartition(".")[0])


def _is_setting(module: str, name: str, value: Any) -> bool:
    """Whether a library's variable may hold the user's own choice: a plain value, a patch, or the environment."""
    if module == "sys" or name.startswith("_"):
        return False
    if type(value) is types.FunctionType:
        return module in ("os", "posixpath") or modules.is_users(value.__globals__.get("__name__", ""))
    return type(value) in ATOMS or type(value) is type(os.environ)


def _own_sources(module: str) -> Iterator[tuple[str, str]]:
    """The files that importing the module would run, as far as they are the user's. It imports nothing."""
    name, folders = "", None
    for part in module.split("."):
        name = f"{name}.{part}" if name else part
        if name in sys.modules:
            folders = namespace_of(name).get("__path__")
        elif spec := _find(name, folders):
            folders = spec.submodule_search_locations
            if spec.origin and modules.is_own_file(name, spec.origin):
                yield name, spec.origin
        else:
            return
        if folders is None:
            return


def _find(name: str, folders: Any) -> importlib.machinery.ModuleSpec | None:
    if folders is None:
        return importlib.util.find_spec(name)
    # With its whole name, a package that has no `__init__.py` would look for its parent in `sys.modules`.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders))
