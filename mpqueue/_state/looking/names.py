"""The variables that a piece of code names, read from its bytecode."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from ..._codec import lazy_imports
from ..._tuples import NamedTuple

Path = tuple[Any, ...]
"""A module's name or a class, and the attributes that follow: `config.RATE` in the script is
`("__main__", "config", "RATE")`.

A path that ends at a module, a class or an instance stands for all of its variables, since the code may then get at
any of them.
"""
Name = Path | type

ANY_MODULE: Path = ("*",)
"""The code picks a module at run time."""
SUBCLASSES: Path = ("<",)
"""The code lists the subclasses of a class."""
ASSIGNS = "="
"""In place of a module: the code assigns to a variable or attribute of the name that follows."""

_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_LOADS, _STORES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}, {"STORE_ATTR", "DELETE_ATTR"}
_OPEN_NAMESPACE = {"globals", "eval", "exec"}
_OPEN_LOCALS = {"locals", "vars", "eval", "exec"}
_ADDERS = {"add", "append", "extend", "setdefault", "update"}
_PICK_MODULE = {"import_module", "__import__"}
_READ_FRAMES = {"query", "eval", "evaluate", "sql"}
"""pandas, numexpr, polars and DuckDB look the words of a formula up in the code that calls them."""


@functools.lru_cache(maxsize=8192)
def names_in(
    code: CodeType, module: str, package: str | None = None, end: int | None = None
) -> frozenset[Name]:
    """`module` is the one in which the code looks its globals up. Give its `package` if it has not been imported.

    With an `end`, only so many instructions are read.
    """
    inner = (names_in(each, module, package) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset[Name](_paths(code, module, package, end) if code.co_names else ()).union(*inner)


@functools.lru_cache(maxsize=8192)
def uses_of(code: CodeType, local: str, end: int | None = None) -> frozenset[tuple[str, ...]]:
    """The chains of attributes that the code takes of a local variable, such as `self`. An empty one is for all."""
    steps = _steps_of(code)[:end]
    uses: set[tuple[str, ...]] = {()} if _OPEN_LOCALS.intersection(code.co_names) else set()
    is_cell = local in code.co_cellvars + code.co_freevars
    for index, step in enumerate(steps):
        if ("_DEREF" if is_cell else "_FAST") in step.opname:
            *before, last = step.argval if type(step.argval) is tuple else [step.argval]
            if local in before or local == last:
                uses.add(() if local in before else _attributes_after(steps, index))
        elif step.opname == "LOAD_GLOBAL" and step.argval == "super":
            uses.update(_uses_of_super(steps, index))
    inner = (each for each in code.co_consts if isinstance(each, CodeType) and local in each.co_freevars)
    return frozenset(uses).union(*(uses_of(each, local) for each in inner))


class Fill(NamedTuple):
    """A place where code may store something: the `chain` of attributes of an argument, or with no `local`, a path."""

    local: str
    chain: Path
    end: int | None
    """The instruction by which it has done so."""
    in_place: bool
    """Whether it only adds to a container there."""


@functools.lru_cache(maxsize=8192)
def fills_in(code: CodeType, module: str) -> list[Fill]:
    if code.co_name in ("__init__", "__post_init__"):
        return []
    steps = [*enumerate(_steps_of(code), 1)]
    assigned = {step.argval: end for end, step in steps if step.opname == "STORE_ATTR"}
    indexed = max([end for end, step in steps if step.opname == "STORE_SUBSCR"], default=0)
    chains = [("", path) for path in names_in(code, module) if type(path) is tuple]
    chains += [
        (local, use) for local in code.co_varnames[: code.co_argcount] for use in uses_of(code, local) if use
    ]
    fills = []
    for local, chain in chains:
        if chain[-1] in assigned:
            fills.append(Fill(local, chain, assigned[chain[-1]], False))
        elif chain[-1] in _ADDERS and len(chain) > 1:
            fills.append(Fill(local, chain[:-1], None, True))
        elif indexed:
            fills.append(Fill(local, chain, indexed, True))
    return fills


def _uses_of_super(steps: list[dis.Instruction], index: int) -> Iterator[tuple[str, ...]]:
    """Where `super()` is a call, it takes `self` with no instruction that names it."""
    for place, step in enumerate(steps[index + 1 : index + 3], index + 1):
        if step.opname in ("CALL", "CALL_FUNCTION"):
            yield _attributes_after(steps, place)


def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _attributes_after(steps: list[dis.Instruction], index: int) -> tuple[str, ...]:
    attributes: tuple[str, ...] = ()
    for step in itertools.islice(steps, index + 1, None):
        if step.opname in _LOADS or step.opname in _STORES:
            attributes += (step.argval,)
        # `app.calls += 1` first copies `app` on the stack.
        if step.opname not in _LOADS and step.opname != "DUP_TOP" and (step.opname, step.arg) != ("COPY", 1):
            break
    return attributes


def _paths(code: CodeType, module: str, package: str | None, end: int | None) -> Iterator[Path]:
    steps = _steps_of(code)[:end]
    for index, step in enumerate(steps):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and code.co_name != "__init__"):
            yield ASSIGNS, step.argval
        if step.opname in _GLOBALS:
            yield (path := (module, step.argval, *_attributes_after(steps, index)))
            if path[1:3] == ("sys", "modules"):
                yield from (ANY_MODULE, (module,))
            elif path[1] in _OPEN_NAMESPACE:
                yield (module,)
        elif step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            with contextlib.suppress(ImportError):  # a relative import outside a package fails in the job too
                package = getattr(sys.modules.get(module), "__package__", package)
                yield from _imported(
                    importlib.util.resolve_name("." * level + step.argval, package), members, code
                )
    if _PICK_MODULE.intersection(code.co_names):
        yield ANY_MODULE
    if "__subclasses__" in code.co_names:
        yield SUBCLASSES
    if "get_type_hints" in code.co_names:  # It evaluates the annotations that are strings.
        yield (module,)
    if _READ_FRAMES.intersection(code.co_names) or ("execute" in code.co_names and "duckdb" in sys.modules):
        formulas = (step.argval for step in steps if step.opname == "LOAD_CONST" and type(step.argval) is str)
        yield from ((module, word) for formula in formulas for word in re.findall(r"[^\W\d]\w*", formula))


def _imported(module: str, members: tuple[str, ...] | None, code: CodeType) -> Iterator[Path]:
    if members:
        for member in members:
            yield from ((module, member), (f"{module}.{member}",))
        return
    yield (module,)
    while module := module.rpartition(".")[0]:
        yield from ((module, name) for name in code.co_names if f"{module}.{name}" not in sys.modules)


def behind(lazy: object, attributes: list[str]) -> list[Path]:
    """Where code gets to, once it uses a lazy import and takes these attributes of it."""
    module, member = lazy_imports.target_of(lazy)
    if member:
        return [(module, member, *attributes), (f"{module}.{member}", *attributes)]
    # The second is for what the import runs.
    return [(module.partition(".")[0], *attributes), (module, "__name__")]


def in_lazy_submodules(package: str, attributes: list[str]) -> list[Path]:
    """After `lazy import a.b`, the package `a` has no `b` until that is used."""
    first, rest = ".".join([package, *attributes[:1], ""]), attributes[1:]
    asked = [name for name in lazy_imports.pending().copy() if f"{name}.".startswith(first)]
    if attributes:
        return [(first[:-1], *rest)] if asked else []
    return [(name,) for name in sorted(asked)]


def in_order(names: Iterable[Name]) -> list[Name]:
    """The same in every run, so that a seeded script's random generators arrive in the same order."""
    return sorted(names, key=_text_of)


def _text_of(name: Name) -> tuple[str, ...]:
    owner, *rest = (name,) if isinstance(name, type) else name
    return owner.__qualname__ if isinstance(owner, type) else owner, *rest
