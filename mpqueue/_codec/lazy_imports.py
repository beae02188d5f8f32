"""From Python 3.15, `lazy import` binds a placeholder, which the first use replaces. Nothing here is such a use.

Python loads one when it is read as a global or as an attribute of a module, but not when it is read from a dict.
"""

from __future__ import annotations

import ast
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

_CLASS: type | None = getattr(types, "LazyImportType", None)


def is_lazy(obj: object) -> bool:
    return type(obj) is _CLASS


def target_of(lazy: object) -> tuple[str, str]:
    """The module and the member that it imports. With no member, it stands for the module's topmost package."""
    name = repr(lazy).split("'")[1]
    # `import a.b` and `from a import b` look alike. Only the latter holds more than the one name.
    if [each for each in gc.get_referents(lazy) if type(each) is str] == [name]:
        return name, ""
    module, _, member = name.rpartition(".")
    return module, member


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    return (lambda lazy: (make, target_of(lazy))) if cls is _CLASS else None


def make(module: str, member: str = "") -> object:
    """The reverse of `target_of`. Python allows a lazy import only at the top level of some code."""
    if not member:
        return eval("__lazy_import__(module)", {"module": module})
    tree: Any = ast.parse("lazy from module import member as found")
    tree.body[0].module, tree.body[0].names[0].name = module, member
    code, namespace = compile(tree, "<lazy import>", "exec"), dict[str, object]()
    # Of a loaded module, Python would take the member at once, before the caller's value for it has arrived.
    hidden = {module: sys.modules.pop(module)} if module in sys.modules else {}
    try:
        exec(code, namespace)
    finally:
        sys.modules.update(hidden)
    return namespace["found"]


def pending() -> set[str]:
    """The dotted names that lazy imports have asked for. A package loads such a submodule when that is first named."""
    return getattr(sys, "lazy_modules", set())
