"""How to read an object, and whether a copy would equal it, by its class."""

from __future__ import annotations

import builtins
import collections
import copyreg
import ctypes
import enum
import functools
import gc
import marshal
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from ..._codec import naming
from ..._codec.modules import is_users
from ..._codec.pickler import CACHED_FUNCTION
from ..._tuples import NamedTuple
from ..attributes import MISSING, attributes_of, fields_of, find_in, package_of, slots_of
from ..libraries import objects
from ..libraries.generators import is_generator_class
from ..libraries.objects import Parts


class Kind(enum.Enum):
    CLASS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    CACHE = enum.auto()
    """A function under `functools.lru_cache`."""
    CONSTANT = enum.auto()
    FROZEN = enum.auto()
    """It never changes, but what it holds may."""
    CONTAINER = enum.auto()
    INSTANCE = enum.auto()
    """Its attributes are all of its state, and its class is the user's or from one of the `_BARE_PACKAGES`."""
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    """A random generator. Its state does not count, since each worker has a stream of its own."""
    LIBRARY = enum.auto()
    NATIVE = enum.auto()
    """It keeps its state in C, so its parts are those of its pickle."""
    HANDLE = enum.auto()
    """It stands for something outside the program's data, such as a lock or a file. Only its identity counts."""


class Anatomy(NamedTuple):
    kind: Kind
    parts: Parts
    """What an object holds. For a `NATIVE` one, it raises if there is no telling."""
    plain: bool
    """Whether a copy is sure to equal the object, if that is so for its parts."""
    length: Callable[[Any], int] | None = None
    """For what may have too many parts to list."""
    is_users: bool = False
    is_opaque: bool = False
    """Whether it is a library's native object that has no pickle, though its holder may have one."""
    hashes_itself: bool = False
    """Whether its hash is the user's code, which fails if a pickle's cycle leads to an instance that is half made."""


def _nothing(_: object) -> Iterable[Any]:
    return ()


def _items(mapping: dict[Any, Any]) -> Iterable[Any]:
    return chain(dict.values(mapping), dict.keys(mapping))


def _members(cls: Any) -> Parts:
    """The iterator is made only as it is drained, since it would raise if another thread edited in between."""
    return lambda container: chain.from_iterable(map(cls.__iter__, [container]))


def _deque(queue: object) -> Iterable[Any]:
    return chain([vars(collections.deque)["maxlen"].__get__(queue)], _members(collections.deque)(queue))


def _ordered_items(mapping: object) -> Iterable[Any]:
    """Its own iterator would hash the keys, which may run the user's code. The collector has them in order."""
    attributes = attributes_of(mapping)
    return [each for each in gc.get_referents(mapping) if each is not attributes]


def _ordered_dict(mapping: object) -> Iterable[Any]:
    return chain(_ordered_items(mapping), _items(attributes_of(mapping)))


def _partial(partial: Any) -> Iterable[Any]:
    """To ask for its `__dict__` would make one, and so change its pickle."""
    *call, attributes = partial.__reduce__()[2]
    return chain(call, _items(attributes or {}))


def _function(function: types.FunctionType) -> Iterable[Any]:
    if naming.is_dispatcher(function):
        return [vars(function)["registry"]]
    carried = {} if naming.home_of(function) else naming.globals_of(function)
    return *_definition(function), *_items(vars(function)), *_items(carried)


_definition = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__closure__")


def _module(module: types.ModuleType) -> Iterable[Any]:
    """One that was loaded by its path travels as data."""
    variables = {} if naming.name_of_module(module) else attributes_of(module).copy()
    return _items({name: value for name, value in variables.items() if not name.startswith("__")})


def entries_of(cached: Any) -> list[Any]:
    """The key and the result of each entry of an `lru_cache`, in turn."""
    _, _, most, size = cached.cache_info()
    held = [each for each in gc.get_referents(cached) if not _is_machinery(each)]
    if most is not None:
        return held[: 2 * size]
    table = next(each for each in held if type(each) is dict and each is not vars(cached))
    return [*chain.from_iterable(table.items())]


def _is_machinery(obj: object) -> bool:
    return type(obj) is type and obj.__name__.startswith("_lru_")


_PARTIAL = type(functools.partial(id))
_CONTAINERS: dict[type, Anatomy] = {
    collections.OrderedDict: Anatomy(Kind.CONTAINER, _ordered_items, True, dict.__len__),
    collections.defaultdict: Anatomy(
        Kind.CONTAINER, lambda each: chain(_items(each), [each.default_factory]), True, dict.__len__
    ),
    dict: Anatomy(Kind.CONTAINER, _items, True, dict.__len__),
    list: Anatomy(Kind.CONTAINER, list.__iter__, True, list.__len__),
    set: Anatomy(Kind.CONTAINER, _members(set), True, set.__len__),
    collections.deque: Anatomy(Kind.CONTAINER, _deque, True, collections.deque.__len__),
    **{cls: Anatomy(Kind.FROZEN, cls.__iter__, True, cls.__len__) for cls in (tuple, frozenset)},
    **{
        cls: Anatomy(Kind.FROZEN, vars(cls)["__getnewargs__"], True)
        for cls in (int, float, complex, str, bytes)
    },
    _PARTIAL: Anatomy(Kind.CONTAINER, operator.attrgetter("func", "args", "keywords"), True),
    property: Anatomy(Kind.FROZEN, operator.attrgetter("fget", "fset", "fdel"), True),
}
"""Python's own, as they are read in their subclasses too."""
_FROZEN_DICT: Any = getattr(builtins, "frozendict", None)
if _FROZEN_DICT:
    _CONTAINERS[_FROZEN_DICT] = Anatomy(
        Kind.FROZEN, lambda each: chain.from_iterable(_FROZEN_DICT.items(each)), True, _FROZEN_DICT.__len__
    )
_HOLDERS: tuple[type, ...] = (
    *(types.MethodType, types.MappingProxyType, slice, type({}.keys()), type({}.values()), type({}.items())),
    *(types.MethodWrapperType, operator.attrgetter, operator.itemgetter),
)
_DESCRIPTORS: tuple[type, ...] = (
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
_EXACT: dict[type, Anatomy] = {
    **_CONTAINERS,
    # Unlike the other containers, these two take attributes even without a subclass.
    collections.OrderedDict: Anatomy(Kind.CONTAINER, _ordered_dict, True, dict.__len__),
    _PARTIAL: Anatomy(Kind.CONTAINER, _partial, True),
    **dict.fromkeys(_HOLDERS, Anatomy(Kind.FROZEN, gc.get_referents, True)),
    **dict.fromkeys((staticmethod, classmethod), Anatomy(Kind.FROZEN, lambda each: [each.__func__], True)),
    **dict.fromkeys(_DESCRIPTORS, Anatomy(Kind.CONSTANT, lambda each: [each.__qualname__], True)),
    types.BuiltinFunctionType: Anatomy(Kind.FROZEN, lambda each: [each.__name__, each.__self__], True),
    types.CellType: Anatomy(Kind.CONTAINER, gc.get_referents, True),
    types.CodeType: Anatomy(Kind.CONSTANT, lambda code: [marshal.dumps(code, 2)], True),
    types.FunctionType: Anatomy(Kind.FUNCTION, _function, True),
    functools.cached_property: Anatomy(Kind.FROZEN, lambda each: [each.func], True),
    CACHED_FUNCTION: Anatomy(Kind.CACHE, lambda cached: [cached.__wrapped__], True),
    object: Anatomy(Kind.HANDLE, _nothing, False),
    type(getattr(collections.namedtuple("Pair", "a"), "a")): Anatomy(Kind.CONSTANT, _nothing, True),  # noqa: B009
}
_BARE_PACKAGES = {"", "abc", "argparse", "collections", "functools", "typing"}
"""Their classes keep no hidden state in an instance. The empty name stands for the user's own code."""
_HOOKS = {"__getstate__", "__setstate__", "__new__", "__del__", "__getattr__", "__getattribute__"}
_CONTAINER_HOOKS = {"__setitem__", "__iter__", "append", "extend", "items"}
_ARGUMENTS = vars(BaseException)["args"]
_HEAP_TYPE = 1 << 9
_POINTER = ctypes.sizeof(ctypes.c_void_p)

# These are by address, since a metaclass can make its classes unhashable.
anatomies: dict[int, Anatomy] = {id(cls): anatomy for cls, anatomy in _EXACT.items()}
_watched: dict[int, weakref.ref[type]] = {}


def anatomy_of(cls: type) -> Anatomy:
    if (anatomy := anatomies.get(id(cls))) is None:
        address = id(cls)
        _watched[address] = weakref.ref(
            cls, lambda _: (anatomies.pop(address, None), _watched.pop(address, None))
        )
        anatomy = anatomies[address] = _classify(cls)._replace(
            is_users=is_users(str(cls.__module__)), hashes_itself=_hashes_itself(cls)
        )
    return anatomy


def kind_of(cls: type) -> Kind:
    return anatomy_of(cls).kind


def _classify(cls: type) -> Anatomy:
    if issubclass(cls, type):
        return Anatomy(Kind.CLASS, _nothing, True)
    if issubclass(cls, types.ModuleType):
        return Anatomy(Kind.MODULE, _module, True)
    if issubclass(cls, weakref.ref):
        return Anatomy(Kind.LIBRARY, lambda each: [weakref.ref.__call__(each)], False)
    if issubclass(cls, BaseException):
        return Anatomy(Kind.LIBRARY, _joined(lambda error: [_ARGUMENTS.__get__(error)], _fields(cls)), False)
    return _listed_anatomy(cls) or _reader_by_layout(cls)


def _listed_anatomy(cls: type) -> Anatomy | None:
    """For a class that `libraries` knows, or whose base it knows."""
    names = _names_of(cls)
    if names[0] == "numpy.flatiter":  # the members of an array of objects
        return Anatomy(Kind.FROZEN, iter, True, len)
    for name in names:
        if name in objects.CONSTANTS or name in objects.CONSTANTS_BY_PICKLE:
            parts = objects.CONSTANTS.get(name) or _pickled(cls)
            if package_of(cls) or name in objects.KNOWN_BY_NAME:
                return Anatomy(Kind.CONSTANT, parts, True)
            # The user's subclass may have attributes, which the pickle of its base drops.
            return Anatomy(Kind.LIBRARY, _joined(parts, _users_fields(cls)), False)
        if name in objects.ARRAYS:
            return Anatomy(Kind.ARRAY, _joined(objects.ARRAYS[name], _state_of(cls)), objects.is_plain(names))
        if name in objects.READERS:
            return Anatomy(Kind.LIBRARY, objects.READERS[name], objects.is_plain(names))
    if is_generator_class(cls):
        return Anatomy(Kind.GENERATOR, _users_fields(cls), not _has_hooks(cls))
    return Anatomy(Kind.HANDLE, _users_fields(cls), False) if objects.is_handle(names) else None


def _reader_by_layout(cls: type) -> Anatomy:
    """By where its instances keep their state: in C, in a built-in container, or in their attributes."""
    base = next((each for each in _CONTAINERS if issubclass(cls, each)), types.SimpleNamespace)
    others = [each for each in cls.__mro__ if not any(each is known for known in base.__mro__)]
    if any(map(_is_native, others)):
        return _native_anatomy(cls)
    if all(package_of(each) in _BARE_PACKAGES for each in others):
        kind = Kind.CONTAINER if base in _CONTAINERS else Kind.INSTANCE
        anatomy = Anatomy(kind, _fields(cls), not _has_hooks(cls))
    else:
        anatomy = Anatomy(Kind.LIBRARY, _state_of(cls), objects.is_plain(_names_of(cls)))
    if members := _CONTAINERS.get(base):
        return anatomy._replace(parts=_joined(members.parts, anatomy.parts), length=members.length)
    return anatomy


def _native_anatomy(cls: type) -> Anatomy:
    if _is_proxy(cls):
        return Anatomy(Kind.LIBRARY, gc.get_referents, False)
    has_pickle = _pickling_hook(cls) is not None or cls in copyreg.dispatch_table
    is_opaque = not objects.POINTERS.isdisjoint(_names_of(cls)) or not (has_pickle or _is_pythons(cls))
    parts = _joined(_users_fields(cls), _pickled(cls))
    return Anatomy(Kind.NATIVE, parts, objects.is_plain(_names_of(cls)), is_opaque=is_opaque)


def _names_of(cls: type) -> list[str]:
    """Of the class and its bases, as `libraries` writes them."""
    return [f"{package_of(base)}.{base.__name__}" for base in cls.__mro__]


def _has_hooks(cls: type) -> bool:
    """Whether the user's code has a say in how an instance is copied or dropped."""
    if package_of(cls):
        return False
    # Even a base's own way to pickle, such as a `defaultdict`'s, calls the constructor or drops the attributes.
    reduces = any(find_in(cls, name) is not vars(object)[name] for name in ("__reduce__", "__reduce_ex__"))
    if reduces or any(cls is each for each in list(copyreg.dispatch_table)):
        return True
    hooks = _HOOKS | _CONTAINER_HOOKS if issubclass(cls, (list, dict)) else _HOOKS
    if slots_of(cls) and find_in(cls, "__setstate__") is MISSING:  # Pickle then assigns to each slot.
        hooks = hooks | {"__setattr__"}
    own = [vars(base) for base in cls.__mro__ if not package_of(base)]
    return any(not _is_generated(each[name]) for each in own for name in hooks & each.keys())


def _is_generated(hook: object) -> bool:
    """Whether a dataclass or a named tuple has it from Python."""
    function = hook.__func__ if type(hook) is staticmethod else hook
    return type(function) is types.FunctionType and str(function.__module__).startswith(
        ("dataclasses", "namedtuple_")
    )


def _hashes_itself(cls: type) -> bool:
    """A frozen dataclass does not count, since all that it hashes was made before it."""
    is_frozen = getattr(find_in(cls, "__dataclass_params__"), "frozen", False)
    has_own = type(find_in(cls, "__hash__")) is types.FunctionType
    return has_own and not (is_frozen or package_of(cls) or issubclass(cls, enum.Enum))


def _is_proxy(cls: type) -> bool:
    """Whether its instances pose as other objects. To pickle a lazy one would wake it."""
    return find_in(cls, "__class__") is not vars(object)["__class__"]


def _is_native(cls: type) -> bool:
    """Whether it gives its instances more room than their attributes and weak references take."""
    if "__slots__" in vars(cls) or not package_of(cls):
        return False
    base: Any = cls.__base__
    adds_dict = cls.__dictoffset__ > 0 == base.__dictoffset__
    adds_weakrefs = cls.__weakrefoffset__ > 0 == base.__weakrefoffset__
    size = base.__basicsize__ + (adds_dict + adds_weakrefs) * _POINTER
    return bool(cls.__basicsize__ > size or cls.__itemsize__ != base.__itemsize__)


def _is_pythons(cls: type) -> bool:
    """Many extensions give their classes the module `builtins`, but those are made at run time."""
    is_made = cls.__flags__ & _HEAP_TYPE and cls.__module__ == "builtins"
    return package_of(cls) in sys.stdlib_module_names and not is_made


def _joined(first: Parts, second: Parts) -> Parts:
    return lambda obj: chain(first(obj), second(obj))


def _fields(cls: type, wanted: Callable[[Any], bool] | None = None) -> Parts:
    slots = bool(slots_of(cls))  # The slots themselves would keep the class alive.

    def read(obj: object) -> Iterable[Any]:
        fields = fields_of(obj, slots_of(type(obj))) if slots else attributes_of(obj)
        if wanted:
            fields = {name: value for name, value in fields.copy().items() if wanted(name)}
        return _items(fields)

    return read


def _state_of(cls: type) -> Parts:
    """The attributes of a library's object, without those that it works out on first use."""
    if not cls.__dictoffset__ and not slots_of(cls):
        return _nothing
    traces = {
        name
        for base in cls.__mro__
        for name, value in vars(base).items()
        if package_of(base) and "cache" in type(value).__name__.lower()
    }.union(*(objects.LEFT_BY_USE.get(package_of(base), ()) for base in cls.__mro__))
    if not package_of(cls):  # In the user's subclass, any other attribute may be the user's.
        return _fields(cls, lambda name: name not in traces)
    return _fields(cls, lambda name: name not in traces and not objects.is_private_cache(name))


def _users_fields(cls: type) -> Parts:
    """A subclass of `Thread` may hold settings, for example."""
    if package_of(cls):
        return _fields(cls, lambda name: name == "__wrapped__") if cls.__dictoffset__ else _nothing
    return _fields(cls, lambda name: type(name) is str and name[:1] != "_")


def _pickled(cls: type) -> Parts:
    return functools.partial(pickled_state, hook=_pickling_hook(cls))


def _pickling_hook(cls: type) -> tuple[int, str] | None:
    """The place among the bases, and the name, of the library's own way to pickle an instance."""
    if _is_proxy(cls) or package_of(cls) == "itertools":  # The pickles of those iterators are deprecated.
        return None
    for place, base in enumerate(cls.__mro__[:-1]):
        for name in "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__":
            if package_of(base) and vars(base).get(name) is not None:
                return place, name
    return None


def pickled_state(obj: Any, hook: Any = MISSING) -> Iterable[Any]:
    """What a library would pickle of the object. Raises if it has no way to."""
    cls = type(obj)
    if package_of(cls) and (reduce := copyreg.dispatch_table.get(cls)):
        return [reduce(obj)]
    if (hook := _pickling_hook(cls) if hook is MISSING else hook) is None:
        raise pickle.PicklingError(f"a {cls.__name__} has no pickle")
    method = getattr(cls.__mro__[hook[0]], hook[1])
    return [method(obj, 4) if hook[1] == "__reduce_ex__" else method(obj)]
