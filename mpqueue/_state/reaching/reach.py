"""The one walk of names. It goes from the names in some code to the variables, and on through their values.

The variables are those of the script, of the user's modules and of the user's classes; and the public names of a
library's module that the user's code spells out, such as `Image.MAX_IMAGE_PIXELS`. An instance or a class can be
*opened*: then each of its attributes is a variable, and those that the code cannot get at are not reached.
"""

from __future__ import annotations

import abc
import builtins
import functools
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..._codec import modules, naming
from ..._codec.lazy_imports import is_lazy
from ..attributes import MISSING, find_in, package_of
from ..looking.kinds import Kind, kind_of
from ..looking.names import (
    ANY_MODULE,
    SUBCLASSES,
    Name,
    Path,
    behind,
    in_lazy_submodules,
    in_order,
    names_in,
    uses_of,
)
from .sources import own_sources
from .variables import Variable, is_librarys, is_variable, members_at, namespace_at, namespace_of

# How code reaches a variable.
NAMED = 0  # it spells the name out
POSSIBLE = 1  # through a class or an instance, any of whose methods may be called
GUESSED = 2  # through a module that it may look names up in, as by `globals()` or `getattr`

_DEEPEST = 5  # parts in the path of an instance that is opened


class Reach:
    """A subclass says what to do with each variable."""

    def __init__(self) -> None:
        self.names: set[Name] = set()
        self.grades: dict[Variable, int] = {}
        self.listed: list[Path] = []
        """The holders all of whose variables are reached."""
        self.parents: list[type] = []
        """The classes all of whose subclasses are reached."""
        self._queues = deque[Name](), deque[Name](), deque[Name]()
        self._grade = NAMED
        self._opened: dict[int, Variable] = {}
        self._sought: set[str] = set()  # the modules that are not loaded, and have been looked for

    def visit(self, variable: Variable, value: object, *, opened: bool) -> Iterable[Name]:
        """Returns the names in the value. They count only if it is neither `opened` nor a module."""
        raise NotImplementedError

    def visit_unloaded(self, module: str, code: types.CodeType) -> None:
        """For a module of the user's that the code would import, and that is not loaded yet."""

    def opens(self, variable: Variable, value: object) -> bool:
        """Whether to open a class or instance that can be."""
        return False

    def wants(self, path: Path) -> bool:
        """Whether to visit a variable, or to list a holder."""
        return True

    def members(self, holder: Path) -> Iterable[str]:
        return members_at(holder)

    def follow(self, names: Iterable[Name], grade: int = NAMED) -> None:
        """Nearest first, and by grade."""
        self._queues[grade].extend(in_order(names))
        named, possible, guessed = self._queues
        while named or possible or guessed:
            self._grade = NAMED if named else POSSIBLE if possible else GUESSED
            if (name := self._queues[self._grade].popleft()) not in self.names:
                self.names.add(name)
                self._follow((name,) if isinstance(name, type) else name)

    def _add(self, names: Iterable[Name], grade: int = NAMED) -> None:
        self._queues[max(grade, self._grade)].extend(names)

    def _follow(self, path: Path) -> None:
        owner, *attributes = path
        if isinstance(owner, type):
            self._follow_member(owner, None, attributes) if attributes else self._follow_class(owner)
        elif path == SUBCLASSES:
            for cls in in_order(each for each in self.names if isinstance(each, type)):
                self._follow_subclasses(cls)
        elif path == ANY_MODULE:
            self._add(((module,) for module in modules.own_files()), GUESSED)
        elif owner not in sys.modules:
            if owner[0].isidentifier():  # Otherwise it is a mark such as `ASSIGNS`, and no module.
                self._follow_unloaded(owner, attributes)
        elif not attributes or attributes[0] == "__dict__":
            if modules.is_users(owner):
                self._list((owner,), GUESSED)
                self._add(in_lazy_submodules(owner, []), GUESSED)
        else:
            self._follow_global(owner, attributes)

    def _follow_unloaded(self, module: str, attributes: list[str]) -> None:
        """It may lead back to modules that are loaded."""
        self._add(in_lazy_submodules(module, attributes))
        if module not in self._sought and self.wants((module,)):
            for name, package, code in own_sources(module, self._sought):
                self.visit_unloaded(name, code)
                self._add(in_order(names_in(code, name, package)), POSSIBLE)
            self._sought.add(module)

    def _follow_global(self, module: str, attributes: list[str]) -> None:
        name, *rest = attributes
        namespace = namespace_at((module,))
        value = namespace.get(name, MISSING)
        if value is MISSING and "__path__" in namespace:
            self._add(in_lazy_submodules(module, attributes))
        if modules.is_users(module):
            if value is MISSING and "__getattr__" in namespace:
                self._add([(module, "__getattr__")])
            if value is MISSING and name in vars(builtins):
                self._add([("builtins", *attributes)])
        elif name.startswith("_") and not naming.name_of_module(value):
            return
        self._enter((module, name), value, rest)

    def _enter(self, variable: Variable, value: Any, rest: list[str]) -> None:
        """Visit the variable, and go on to the `rest` of the attributes that the code takes of it."""
        module, wanted = naming.name_of_module(value), self.wants(variable)
        opened = wanted and _can_open(variable, value) and self.opens(variable, value)
        if wanted and variable not in self.grades:
            self.grades[variable] = self._grade
            names = self.visit(variable, value, opened=opened)
            self._add(() if module or opened else in_order(names))
        if module and (rest or wanted):
            self._add([(module, *rest)])
        elif is_lazy(value) and (rest or wanted):
            self._add(behind(value, rest))
        elif opened and issubclass(type(value), type):
            self._add([(value, *rest) if rest else value])
        elif opened and (first := self._opened.setdefault(id(value), variable)) != variable:
            self._add([(*first, *rest)])
        elif opened:
            self._follow_instance(variable, value, rest)

    def _follow_instance(self, variable: Variable, instance: object, attributes: list[str]) -> None:
        cls = type(instance)
        if attributes:
            self._follow_member(cls, variable, attributes)
            if is_variable(name := attributes[0], value := namespace_of(instance).get(name, MISSING)):
                self._enter((*variable, name), value, attributes[1:])
        if not attributes or _has_lookup_hooks(cls):
            self._add([cls] if not package_of(cls) else [])
            self._list(variable, POSSIBLE)

    def _follow_member(self, cls: type, instance: Variable | None, attributes: list[str]) -> None:
        """The code takes these attributes of the class, or of the `instance` of it in that variable."""
        name, *rest = attributes
        for base in cls.__mro__:  # `super()` leads to the members that are overridden too.
            member = vars(base).get(name, MISSING)
            if not package_of(base) and is_variable(name, member):
                self._enter((base, name), member, rest)
            if member is not MISSING:
                self._follow_receiver(cls, instance, member)
        if name.startswith("__") or (not instance and find_in(cls, name) is MISSING):
            self._add([instance or cls])

    def _follow_receiver(self, cls: type, instance: Variable | None, member: object) -> None:
        """Go on to what a member takes of the class or instance that it is handed."""
        if type(member) is classmethod:
            self._follow_methods((cls,), [member.__func__])
        elif type(member) is types.FunctionType and instance:
            self._follow_methods(instance, [member])
        elif type(member) is property and instance:
            self._follow_methods(instance, [member.fget, member.fset, member.fdel])
        elif type(member) is functools.cached_property and instance:
            self._follow_methods(instance, [member.func])
        elif _is_other_descriptor(member):
            self._add([instance or cls])

    def _follow_methods(self, receiver: Path, methods: list[Any]) -> None:
        for method in methods:
            if type(method) is types.FunctionType and method.__code__.co_argcount:
                uses = uses_of(method.__code__, method.__code__.co_varnames[0])
                self._add((*receiver, *each) for each in sorted(uses))
            elif method is not None:
                self._add([receiver])

    def _follow_class(self, cls: type) -> None:
        self.names.add(cls)
        if self._list((cls,), POSSIBLE):
            self._add((each for each in (*cls.__bases__, type(cls)) if not package_of(each)), POSSIBLE)
        if SUBCLASSES in self.names:
            self._follow_subclasses(cls)

    def _follow_subclasses(self, cls: Any) -> None:
        self.parents.append(cls)
        self._add((child for child in type.__subclasses__(cls) if not package_of(child)), POSSIBLE)

    def _list(self, holder: Path, grade: int) -> bool:
        if (wanted := self.wants(holder)) and holder not in self.listed:
            self.listed.append(holder)
            self._add(((*holder, name) for name in self.members(holder)), grade)
        return wanted


def _can_open(variable: Variable, value: Any) -> bool:
    if issubclass(type(value), type):
        return not package_of(value) and (type(value) is type or type(value) is abc.ABCMeta)
    cls = type(value)
    is_instance = kind_of(cls) is Kind.INSTANCE and not issubclass(cls, functools.partialmethod)
    return is_instance and len(variable) <= _DEEPEST and not is_librarys(variable)


def _has_lookup_hooks(cls: type) -> bool:
    return any(
        type(find_in(cls, hook)) is types.FunctionType
        for hook in ("__getattr__", "__getattribute__", "__setattr__")
    )


def _is_other_descriptor(member: object) -> bool:
    """Whether it is handed the object of which it is taken, and may do anything with that."""
    harmless = (staticmethod, types.FunctionType, types.MemberDescriptorType)
    return find_in(type(member), "__get__") is not MISSING and not any(
        type(member) is cls for cls in harmless
    )
