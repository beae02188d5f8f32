"""The basis of a map: hashes of its function, of the code and data that this reaches, and of its settings."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from xxhash import xxh3_64_digest

from .._codec import modules, naming
from .._codec.exceptions import describe
from .._codec.lazy_imports import is_lazy
from .._state.attributes import MISSING
from .._state.looking.names import ASSIGNS, Name, Path
from .._state.reaching.reach import Reach
from .._state.reaching.variables import Variable, is_librarys, label_of, value_of
from . import libraries, unpicklable
from .array_contents import memmap_under
from .fingerprint import Fingerprinter
from .rule import Basis
from .stamps import stamp_of

_FIELDS = ("__dataclass_fields__", "__pydantic_fields__", "__match_args__", "_member_map_")
"""What decorators and metaclasses have made of the user's declarations in a class."""


class Program:
    """A map's function and all that it reaches, as they are at the call."""

    def __init__(self, fn: object, version: object, settings: Mapping[str, Any]) -> None:
        """`settings` are by their labels. A `version` stands in for the function."""
        builder = BasisBuilder.of_map(fn, version, settings)
        self.basis, self._bindings = builder.basis(), builder.bindings()
        self._item_bases: dict[frozenset[Name], Basis] = {}
        if version is not None:  # It still matters which arrays the jobs may write to.
            builder = BasisBuilder(Fingerprinter(arguments=False, thorough=True, memmaps=False), strict=False)
            builder.add("", (fn, *settings.values()))
            builder.basis()
        self.classes = [each for each in builder.names if isinstance(each, type)]
        files = [(each, memmap_under(each.memory)) for each in builder.notes.shared]
        self.memmaps = [whole for _, whole in files if whole is not None]
        self.shared = [each for each, whole in files if version is None or whole is None]
        """The memory in which a job's writes would be missed by a later run, or would change its basis."""

    def basis_of(self, names: set[Name], on_classes: Callable[[Iterable[type]], object]) -> Basis:
        """That of an item which has these names. `on_classes` gets the classes among those that are new."""
        if (key := frozenset(names)) not in self._item_bases:
            on_classes(each for each in names if isinstance(each, type))
            builder = BasisBuilder(Fingerprinter(arguments=False, thorough=True))
            self._item_bases[key] = builder.basis(() if self.basis.has_version else names)
            self._bindings = builder.bindings() | self._bindings
        return self._item_bases[key]

    def rebound(self) -> str | None:
        """The label of a variable in these bases that has got another value since."""
        return next(
            (label_of(key) for key, each in self._bindings.items() if value_of(key) is not each), None
        )

    def let_go(self) -> None:
        """Keep none of the user's data alive."""
        self.shared, self.memmaps, self._bindings = [], [], {}


class BasisBuilder(Reach):
    """Hashes values, and all of the user's code and data that they reach."""

    def __init__(self, notes: Fingerprinter, *, strict: bool = True) -> None:
        """Unless it is `strict`, it passes over a value that cannot be hashed."""
        super().__init__()
        self.notes, self._strict = notes, strict
        self._parts: dict[str, set[bytes]] = {}  # Two classes may have the same name, and so one label.
        self._opaque: dict[str, type] = {}
        self._variables: dict[Variable, Any] = {}

    @classmethod
    def of_map(cls, fn: object, version: object, settings: Mapping[str, Any]) -> BasisBuilder:
        _check_version(version)
        modules.adopt_caller()
        builder = cls(Fingerprinter(arguments=False, thorough=version is None))
        own = _parts_of(fn) if version is None else {"version": version}
        for label, value in {**own, **settings, **libraries.precisions()}.items():
            if value is not None:
                builder.add(label, value)
        for code in libraries.registered_code() if version is None else ():
            builder.add(f"{code.__qualname__!r} (which a library has taken)", code)
        return builder

    def basis(self, names: Iterable[Name] = ()) -> Basis:
        """Follow the names, and all that the values lead to."""
        notes = self.notes
        notes.names.update(names)
        while pending := notes.names - self.names:
            self.follow(pending)
        for path in (each for each in self.names if isinstance(each, tuple)):
            notes.reads_environment |= path[0] == "os"
            # A variable that holds a module has one hash if the code takes an attribute of it, and another if not.
            if module := naming.name_of_module(value := self._variables.get(path[:2])):
                self.add(label_of(path[:2]), module if path[2:] else value)
        if notes.reads_environment:
            for name in _named_in_environment({*notes.texts}):
                self.add(f"the environment variable {name!r}", os.environ[name])
        if notes.reads_argv and notes.thorough:
            self.add("the command line", sys.argv[1:])
        if notes.reads_docstrings:
            self.add("a docstring", {each for each in notes.docstrings if isinstance(each, str)})
        files = filter(None, [*unpicklable.files_of_readers(notes.handles), *notes.files])
        if stamps := [*filter(None, map(stamp_of, files))]:
            self.add("a file that is open for reading", sorted(stamp[1:] for stamp in stamps))
        digests = {label: xxh3_64_digest(b"".join(sorted(each))) for label, each in self._parts.items()}
        return Basis({label: digest.hex() for label, digest in digests.items()}, self._opaque)

    def bindings(self) -> dict[Variable, Any]:
        """The user's variables in the basis, and their values, apart from those that running its code rebinds."""
        return {
            key: each
            for key, each in self._variables.items()
            if (ASSIGNS, key[1]) not in self.names and not is_lazy(each)
        }

    def add(self, label: str, value: object) -> None:
        try:
            self._parts.setdefault(label, set()).add(self.notes.of(value))
        except Exception as error:
            if self._strict:
                raise ValueError(
                    f"cannot tell whether {label} has changed since an earlier run ({describe(error)}). "
                    f"A version= stands in for the function and all that it reaches"
                ) from error
        while self.notes.opaque:
            self._opaque[label] = self.notes.opaque.pop()

    # What the walk of names meets.

    def wants(self, path: Path) -> bool:
        return path[1:] != ("__file__",)

    def members(self, holder: Path) -> Iterable[str]:
        if isinstance(holder[0], type):
            self._add_class(holder[0])
        return super().members(holder)

    def visit(self, variable: Variable, value: object, *, opened: bool) -> Iterable[Name]:
        if variable == ("sys", "argv"):
            self.add("the command line", sys.argv[1:])
        elif is_librarys(variable):
            if libraries.is_setting(variable[0], variable[1], value):
                self.add(label_of(variable), value)
        elif value is not MISSING:
            self._variables[variable] = value
            if not naming.name_of_module(value):
                self.add(label_of(variable), value)
        return ()

    def visit_unloaded(self, module: str, code: CodeType) -> None:
        """A module of the user's that only workers load counts by its source."""
        self.add(f"the module {module!r}", code)

    def _add_class(self, cls: type) -> None:
        """All of its body counts, and not only its variables."""
        notes = self.notes
        self.add(f"the class {cls.__qualname__!r}", (cls.__bases__, type(cls)))
        notes.docstrings.append(vars(cls).get("__doc__"))
        for name, value in list(vars(cls).items()):
            if name in _FIELDS or (notes.thorough and not libraries.is_bookkeeping(name, value)):
                self.add(label_of((cls, name)), value)
        if notes.thorough and (annotations := _annotations_of(cls)):
            known = len(notes.texts)
            if [*annotations] == [*vars(cls).get("__dataclass_fields__", ())][-len(annotations) :]:
                notes.of([*annotations.values()])  # Its fields have them, and count already.
            else:
                self.add(
                    label_of((cls, "__annotations__")),
                    [(key.encode(), each) for key, each in annotations.items()],
                )
            words = re.findall(r"[^\W\d][\w.]*", " ".join(notes.texts[known:]))  # A string may name a class.
            notes.names.update((cls.__module__, *word.split(".")) for word in words)
        if notes.thorough and (sources := libraries.sources_of_settings(cls))[0]:
            notes.reads_environment = True
            notes.texts += sources[0]
            notes.files += sources[1]


def _annotations_of(cls: type) -> Mapping[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    else:
        found = vars(cls).get("__annotations__")
        return found if isinstance(found, dict) else {}


def _check_version(version: object) -> None:
    """Refuse what may differ from run to run for no reason."""
    (notes := Fingerprinter(arguments=True)).of(version)
    if notes.handles or callable(version) or type(version) is object:
        raise TypeError(f"version must be a plain value, such as a number or a string, got {version!r}")


def _parts_of(fn: object) -> dict[str, Any]:
    """The arguments of a `partial` have labels of their own, so that a discard can name the one that has changed."""
    if type(fn) is dict:  # These are the steps of a pipeline, by their labels.
        return fn
    if type(fn) is not functools.partial:
        return {"the function": fn}
    arguments = [*enumerate(fn.args, 1), *fn.keywords.items()]
    parts = {f"the function's argument {name!r}": (value,) for name, value in arguments}
    return {"the function": (fn.func, [name.encode() for name in fn.keywords]), **parts}


def _named_in_environment(texts: set[str]) -> list[str]:
    """The variables that the texts name: as they are, as `$NAME`, or by a part such as `APP_` or `_SIZE`."""
    prefixes = tuple(text for text in texts if text.endswith("_") and text.strip("_"))
    suffixes = tuple(text for text in texts if text.startswith("_") and text.isupper())
    expanded = {name for text in texts if "$" in text for name in re.findall(r"\$\{?(\w+)", text)}
    named = (texts | expanded) - {"_"}  # The shell sets that one for each command.
    return [
        name for name in os.environ if name in named or name.startswith(prefixes) or name.endswith(suffixes)
    ]
