"""The caller's end of the codec."""

from __future__ import annotations

import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from .._channel.arena import CALLER, Arena
from .._mutex import Mutex, held_here
from .._tuples import NamedTuple
from . import modules, naming, sharing
from .arrays import CallerArrays
from .catalog import Catalog, Holder, all_classes
from .exceptions import untravelled
from .pickler import Pickler, Reduction
from .values import Codec


class Inheritance(NamedTuple):
    objects: dict[int, Holder]
    """By their tokens."""
    modules: set[str]
    """The user's."""


class CallerCodec(Codec):
    def __init__(self, files: tuple[int, int], workers: int) -> None:
        super().__init__(int.from_bytes(os.urandom(4), "little") >> 1, Arena(files, CALLER, workers))
        modules.adopt_caller()
        self.inherited: dict[int, Holder] = {}
        """The objects that workers have by fork, by their tokens."""
        self.arrays: CallerArrays = CallerArrays(self.key, files, self.inherited)
        self.inherited_modules: set[str] = set()
        """The user's modules that workers have by fork, and so do not import."""
        self.why_fresh: str | None = None
        self.mutex = Mutex()
        self._imported_classes: dict[str, dict[str, Holder]] = {}
        self.catalog = Catalog(self, self.inherited)

    def inheritance(self, others: Iterable[Any]) -> Inheritance:
        """What a fork would have now: all classes, and these `others` that the caller may want to name."""
        objects = {id(each): weakref.ref(each) for each in others if type(each).__weakrefoffset__}
        return Inheritance(
            objects | all_classes() | self.catalog.defined(), {"__main__", *modules.own_files()}
        )

    def inherit(self, inheritance: Inheritance) -> None:
        """The template is a fork."""
        self.catalog.replace_inherited(inheritance.objects)
        self.inherited_modules.intersection_update(inheritance.modules)
        self.inherited_modules.update(inheritance.modules)
        self.why_fresh = None

    def inherit_nothing(self, why: str) -> None:
        """The template is a fresh interpreter."""
        self.inherit(Inheritance({}, set()))
        self.why_fresh, self._imported_classes = why, {}
        for module in modules.own_files():
            self.imported_classes(module)

    def is_inherited(self, obj: object) -> bool:
        return (holder := self.inherited.get(id(obj))) is not None and holder() is obj

    def can_pickle(self, value: object) -> bool:
        """Whether a copy can be made for a process that has inherited nothing."""
        try:
            Pickler(_Stranger(0, self.arena)).dump(value)
        except Exception:
            return False
        return True

    def share(self, value: object, shape: Any, dtype: Any) -> Any:
        return sharing.share(self.arrays, value, shape, dtype)

    def trim(self) -> None:
        """Let go of what only makes later jobs faster."""
        self.arena.trim()
        self.arrays.heap.trim()

    def in_use_here(self) -> bool:
        """Whether this thread holds one of the codec's locks."""
        return held_here(self.mutex) or self.arena.in_use_here() or self.arrays.heap.in_use_here()

    def close(self) -> None:
        """Keep only what unread results may need."""
        self.arena.close()
        self.arrays.heap.close()

    def goes_by_name(self, cls: type) -> bool:
        if cls.__module__ in self.inherited_modules or not naming.is_importable(cls):
            return False
        outermost = cls.__qualname__.partition(".")[0]
        imported = self.imported_classes(cls.__module__).get(outermost)
        return imported is not None and imported() is naming.look_up(cls.__module__, outermost)

    def imported_classes(self, module: str) -> dict[str, Holder]:
        """Those that an own module had when workers first needed it. Their import lacks any that are added later."""
        if module not in self._imported_classes:
            variables = getattr(sys.modules.get(module), "__dict__", {}).copy().items()
            classes: dict[str, Holder] = {
                name: weakref.ref(value) for name, value in variables if issubclass(type(value), type)
            }
            self._imported_classes[module] = classes
        return self._imported_classes[module]

    def refer(self, obj: object, pickler: Pickler) -> Reduction | None:
        with self.mutex:
            return self.catalog.refer(obj, pickler)

    def recall(self, token: int, definition: bytes | None) -> Any:
        return self.catalog.lookup(token)

    def blame(
        self, fn: object, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: Exception
    ) -> Exception:
        """An error that names the part of a call which could not be pickled."""
        suspects = [
            ("the function", fn),
            *((f"argument {number}", arg) for number, arg in enumerate(args, 1)),
            *((f"argument {keyword!r}", arg) for keyword, arg in kwargs.items()),
        ]
        for what, value in suspects:
            try:
                Pickler(self).dump(value)
            except Exception:
                what = f"{what} (a {type(value).__name__}) of job {naming.name_of(fn)!r}"
                if value is fn and self.why_fresh:
                    what += f", which workers have not inherited because {self.why_fresh},"
                return untravelled(pickle.PicklingError, what, error)
        return untravelled(pickle.PicklingError, f"job {naming.name_of(fn)!r}", error)


class _Stranger(Codec):
    """An end that has the user's modules, but not the script."""

    def refer_to_value(self, obj: object, variable: tuple[str, str], pickler: Pickler) -> Reduction | None:
        return None if variable[0] == "__main__" else super().refer_to_value(obj, variable, pickler)
