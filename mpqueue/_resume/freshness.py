"""Whether a result that was kept by an earlier run is up to date. Checkpoints and `task.map` both decide by this.

It is while the item, the *basis* and the *stamps* are unchanged. The basis is all that the items of a map have in
common: the function, the code and data that it reaches, and the settings that bear on results. The stamps are the
sizes and times of the files that the item names.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import io
import json
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xxhash import xxh3_64_digest

from .._codec import modules, naming
from .._codec.exceptions import describe
from .._codec.values import ATOMS
from .._state.holdings import is_instance, subclasses_of
from .._state.names import ANY_MODULE, ASSIGNS, SUBCLASSES, Name, in_order, names_in
from .._state.owners import Variable, label_of, namespace_of
from .._state.wire import MISSING, is_variable
from ..events import logger
from .array_contents import SharedContents
from .fingerprint import Fingerprinter
from .stamps import stamps_of, unpack_stamps

FILES_CHANGED = "a file that the item names has changed"

_MOST_NAMED = 3
_FIELDS = ("__dataclass_fields__", "__pydantic_fields__", "__match_args__", "_member_map_")
"""What decorators and metaclasses have made of the user's declarations in a class."""


class Basis:
    """The hash of each part of a basis, by a label that tells the user what it is."""

    def __init__(self, parts: Mapping[str, str], opaque: Mapping[str, type] | None = None) -> None:
        """`opaque` has the parts that hold an object of which only the class could be seen, and that class."""
        self.parts, self._opaque = parts, opaque or {}
        self.text = json.dumps(parts, sort_keys=True).encode()
        self.digest = xxh3_64_digest(self.text)

    @classmethod
    def from_text(cls, text: bytes) -> Basis:
        return cls(json.loads(text))

    def announce_reuse(self, subject: str) -> None:
        """Results are about to be reused, so say what may have changed unseen, unless a version stands in for it."""
        if "version" in self.parts:
            return
        for label, cls in self._opaque.items():
            logger.warning(
                "%s: reusing results, but cannot tell whether the %s in %s has changed, since it cannot be pickled. "
                "Give version=, and change that when you change the object",
                *(subject, cls.__name__, label),
            )

    def changes_since(self, earlier: Basis | None) -> str:
        """Why results of the earlier basis are out of date, as a clause. `None` is for one that is not known."""
        if earlier is None:
            return "they were made by other code or data, or by code that was not recorded"
        now, then = self.parts, earlier.parts
        changed = [label for label in now if label in then and now[label] != then[label]]
        if ("version" in now) != ("version" in then):
            changed = ["version"]
        labels = sorted(changed or now.keys() ^ then.keys())
        more = [f"{len(labels) - _MOST_NAMED} more"] * (len(labels) > _MOST_NAMED)
        *first, last = labels[:_MOST_NAMED] + more
        return f"{', '.join(first)} and {last} have changed" if first else f"{last} has changed"


def announce_discards(subject: str, reasons: Mapping[str, int]) -> None:
    """`reasons` has the number of results for each. Python shows a warning even if logging was never set up."""
    for why, count in reasons.items():
        logger.warning("%s: discarding %d result%s, because %s", subject, count, "s" * (count != 1), why)


def _check_version(version: object) -> None:
    """Refuse what may differ from run to run for no reason."""
    (notes := Fingerprinter(arguments=True)).of(version)
    if notes.handles or callable(version) or type(version) is object:
        raise TypeError(f"version must be a plain value, such as a number or a string, got {version!r}")


class BasisBuilder:
    """Hashes values, and all of the user's code and data that they reach."""

    def __init__(self) -> None:
        self._notes = Fingerprinter(arguments=False)
        self._parts: dict[str, set[bytes]] = {}  # Two classes may have the same name, and so one label.
        self._followed: set[Name] = set()
        self._sources: set[str] = set()
        self._opaque: dict[str, type] = {}
        self._variables: dict[Variable, Any] = {}

    @classmethod
    def of_map(cls, fn: Any, version: object, settings: Mapping[str, Any]) -> BasisBuilder:
        """`settings` are by their labels. A `version` stands in for the function."""
        _check_version(version)
        modules.adopt_caller()
        builder = cls()
        own = _parts_of(fn) if version is None else {"version": version}
        for label, value in {**own, **settings, "the decimal context": _decimal_settings()}.items():
            if value is not None:
                builder._add(label, value)
        return builder

    @property
    def shared(self) -> list[SharedContents]:
        """The arrays in the basis that lie in shared memory."""
        return self._notes.shared

    def basis(self, names: Iterable[Name] = ()) -> Basis:
        """Follow the names, and all that the values lead to."""
        notes = self._notes
        notes.names.update(names)
        while pending := notes.names - self._followed:
            self._followed |= pending
            for name in in_order(pending):
                self._follow(name)
            if SUBCLASSES in notes.names:
                classes = [each for each in notes.names if isinstance(each, type)]
                children = (child for each in classes for child in subclasses_of(each))
                notes.names.update(child for child in children if modules.is_users(child.__module__))
        if notes.reads_environment:
            for variable in _named_in_environment({*notes.texts}):
                self._add(f"the environment variable {variable!r}", os.environ[variable])
        if notes.reads_docstrings:
            self._add("a docstring", {each for each in notes.docstrings if isinstance(each, str)})
        if stamps := _stamps_of_readers(notes.handles):
            self._add("a file that is open for reading", stamps)
        digests = {label: xxh3_64_digest(b"".join(sorted(each))) for label, each in self._parts.items()}
        return Basis({label: digest.hex() for label, digest in digests.items()}, self._opaque)

    def bindings(self) -> dict[Variable, Any]:
        """The user's variables in the basis, and their values, apart from those that its code assigns to."""
        names = self._notes.names
        return {each: value for each, value in self._variables.items() if (ASSIGNS, each[1]) not in names}

    def _add(self, label: str, value: Any) -> None:
        try:
            self._parts.setdefault(label, set()).add(self._notes.of(value))
        except Exception as error:
            raise ValueError(
                f"cannot tell whether {label} has changed since an earlier run ({describe(error)}). "
                f"A version= stands in for the function and all that it reaches"
            ) from error
        while self._notes.opaque:
            self._opaque[label] = self._notes.opaque.pop()

    def _follow(self, name: Name) -> None:
        if isinstance(name, type):
            self._follow_class(name)
        elif name == ANY_MODULE:
            self._notes.names.update((module,) for module in modules.own_files())
        elif name == SUBCLASSES or name[0] == ASSIGNS:
            pass
        elif name[0] not in sys.modules or not modules.is_users(name[0]):
            self._follow_import(name)
        elif len(name) == 1:
            variables = list(namespace_of(name[0]).items())
            self._notes.names.update((name[0], key) for key, value in variables if is_variable(key, value))
        else:
            self._follow_path(name)

    def _follow_class(self, cls: type) -> None:
        self._add(f"the class {cls.__qualname__!r}", (cls.__bases__, type(cls)))
        self._notes.docstrings.append(vars(cls).get("__doc__"))
        for name, value in list(vars(cls).items()):
            if name in _FIELDS or is_variable(name, value):
                self._add(label_of((cls, name)), value)
                self._variables[cls, name] = value

    def _follow_path(self, path: tuple[str, ...]) -> None:
        """Go through modules to the variable at which the path ends."""
        owner, *attributes = path
        for rest, name in zip(reversed(range(len(attributes))), attributes, strict=True):
            namespace, own = namespace_of(owner), modules.is_users(owner)
            value = namespace.get(name, MISSING)
            if own and name == "__dict__":
                self._notes.names.add((owner,))
            elif own and value is MISSING and "__getattr__" in namespace:
                self._notes.names.add((owner, "__getattr__"))
            elif own and value is not MISSING and name != "__file__":
                module = naming.name_of_module(value)
                self._add(label_of((owner, name)), module if module and rest else value)
                self._variables[owner, name] = value
            elif (owner, name) == ("sys", "argv"):
                self._add("the command line", sys.argv[1:])
            elif not own and _is_setting(owner, name, value):
                self._add(label_of((owner, name)), value)
            if (inner := naming.name_of_module(value)) is None:
                return
            owner = inner

    def _follow_import(self, path: tuple[str, ...]) -> None:
        """An import inside a function. A module of the user's that only workers load counts by its source."""
        module = path[0]
        if module in sys.modules:
            self._notes.reads_environment |= module == "os"
            return self._follow_path(path)
        for name, file in _own_sources(module):
            if name not in self._sources:
                self._sources.add(name)
                with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
                    code = compile(source.read(), file, "exec", dont_inherit=True)
                    self._add(f"the module {name!r}", code)
                    package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
                    self._notes.names |= names_in(code, name, package)


def _parts_of(fn: Any) -> dict[str, Any]:
    """The arguments of a `partial` have labels of their own, so that a discard can name the one that has changed."""
    if type(fn) is not functools.partial:
        return {"the function": fn}
    arguments = [*enumerate(fn.args, 1), *fn.keywords.items()]
    parts = {f"the function's argument {name!r}": (value,) for name, value in arguments}
    return {"the function": (fn.func, [name.encode() for name in fn.keywords]), **parts}


def _decimal_settings() -> tuple[int, str] | None:
    """Jobs get the caller's. The defaults are `None`, so that it does not count whether the module is loaded."""
    if not (decimal := sys.modules.get("decimal")):
        return None
    context = decimal.getcontext()
    settings = context.prec, context.rounding
    return None if settings == (28, decimal.ROUND_HALF_EVEN) else settings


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


def _named_in_environment(texts: set[str]) -> list[str]:
    """The variables that the texts name: as they are, as `$NAME`, or by a part such as `APP_` or `_SIZE`."""
    prefixes = tuple(text for text in texts if text.endswith("_") and text.strip("_"))
    suffixes = tuple(text for text in texts if text.startswith("_") and text.isupper())
    expanded = {name for text in texts if "$" in text for name in re.findall(r"\$\{?(\w+)", text)}
    named = (texts | expanded) - {"_"}  # The shell sets that one for each command.
    return [
        name for name in os.environ if name in named or name.startswith(prefixes) or name.endswith(suffixes)
    ]


def _stamps_of_readers(handles: Iterable[Any]) -> list[tuple[int, int]]:
    """Those of the files and archives among the handles that are open for reading only."""
    paths = []
    for handle in handles:
        if is_instance(handle, "zipfile", "ZipFile"):
            paths += [handle.filename] * (handle.mode == "r")
        elif issubclass(type(handle), io.IOBase) or is_instance(handle, "tarfile", "TarFile"):
            paths += [getattr(handle, "name", None)] * (getattr(handle, "mode", "") in ("r", "rb", "rt"))
    stamps = stamps_of(path for path in paths if path and isinstance(path, str))
    return sorted(stamp[1:] for stamp in unpack_stamps(stamps))
