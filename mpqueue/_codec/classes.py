"""Classes that cannot be imported by name: cloudpickle's way to rebuild them, with what it leaves out."""

from __future__ import annotations

import contextlib
import copyreg
import enum
import types
from typing import Any

from cloudpickle.cloudpickle import _dynamic_class_reduce

from .naming import is_importable, look_up


def reduce(cls: type) -> tuple[Any, ...]:
    # From 3.14, annotations are stored, and so copied, only once evaluated.
    if "__annotate_func__" in vars(cls):
        with contextlib.suppress(Exception):
            cls.__annotations__  # noqa: B018
    make, arguments, state, _, _, fill = _dynamic_class_reduce(cls)
    if issubclass(cls, enum.Enum):
        members = {member.name: _own_attributes(member) for member in cls}
        return make, arguments, (fill, state, members), None, None, _fill_enum
    metaclass, name, bases, namespace, *rest = arguments
    if vars(cls).get("__slots__") and not cls.__dictoffset__:
        # Instances that got a dict in place of their slots could not be loaded in the caller.
        namespace = namespace | {"__slots__": vars(cls)["__slots__"]}
    return _skeleton, (make, (metaclass, name, bases, namespace, *rest), bases), state, None, None, fill


def reduce_registered(cls: type) -> Any:
    """For a class whose metaclass has told `copyreg` how to make it again, as DEAP's has."""
    reduction = copyreg.dispatch_table[type(cls)](cls)
    if isinstance(reduction, str) or len(reduction) > 2:
        return reduction
    return _find_or_make, (cls.__module__, cls.__qualname__, *reduction)


def _find_or_make(module: str, qualname: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    """To make it again would replace the class that this process has, and its instances would no longer match."""
    with contextlib.suppress(Exception):
        found = look_up(module, qualname)
        if copyreg.dispatch_table[type(found)](found) == (make, arguments):
            return found
    return make(*arguments)


def _skeleton(make: Any, arguments: tuple[Any, ...], bases: tuple[Any, ...]) -> Any:
    """Make the empty class without running the script's `__init_subclass__` again.

    What that did is in the copy already, and the globals that it uses may not have arrived yet.
    """
    ancestors = {cls for base in types.resolve_bases(bases) for cls in base.__mro__ if not is_importable(cls)}
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in ancestors if "__init_subclass__" in vars(cls)}
    try:
        for cls in hooks:
            del cls.__init_subclass__
        return make(*arguments)
    finally:
        for cls, hook in hooks.items():
            cls.__init_subclass__ = hook


def _own_attributes(member: enum.Enum) -> dict[str, Any]:
    """Those that the enumeration's `__new__` or `__init__` has set, neither of which runs for the copy."""
    return {name: value for name, value in vars(member).items() if not name.endswith("_")}


def _fill_enum(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    fill, state, members = parts
    fill(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)
