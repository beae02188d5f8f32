"""A hash of a value that is the same in every run of a program.

Unlike a hash of its pickle, it does not depend on addresses, on the order of sets, or on which equal parts are one
object. Each object is hashed from the hashes of its parts. The user's classes and modules count by their names alone,
which are noted, so that `freshness.py` can follow them.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import enum
import functools
import gc
import marshal
import os
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import PosixPath
from typing import Any

from xxhash import xxh3_128_digest

from .._codec import naming
from .._codec.lazy_imports import target_of
from .._codec.memory import without_mapping
from .._codec.modules import is_users
from .._codec.paths import text_of_path
from .._codec.values import ATOMS, MARSHAL_VERSION
from .._state.attributes import attributes_of, fields_of, is_instance, package_of, slots_of
from .._state.libraries.generators import is_generator
from .._state.libraries.objects import is_shared_memory
from .._state.looking.kinds import Kind, kind_of
from .._state.looking.names import Name, names_in
from . import libraries, unpicklable
from .array_contents import RecentArrays, SharedContents, hash_of_array, memmap_under
from .bytecode import meaning_of
from .stamps import possible_paths

SCALARS = ATOMS | {PosixPath}

_DEEPEST = 1 << 18
_ONLY_STR = frozenset({str})
_READERS_OF_ENVIRONMENT = (os.getenv, os.getenvb, os.path.expandvars)


_Node = tuple[Iterator[Any], list[bytes], bool]
"""An object that is being hashed: the parts that are left, the hashes so far, and whether their order counts."""


class Fingerprinter:
    """Hashes values, and notes what it has met in them.

    In `arguments`, a random generator counts by its state, and the order of a dict does not count. In the data of the
    user's code, it is the other way round. If it is `thorough`, what a pickle would leave out counts too, since
    forked workers see it. Without `memmaps`, the contents of those that jobs can write to are not read.
    """

    def __init__(
        self,
        *,
        arguments: bool,
        thorough: bool = False,
        memmaps: bool = True,
        recent: RecentArrays | None = None,
    ) -> None:
        self.arguments, self.thorough, self.memmaps = arguments, thorough, memmaps
        self.recent = recent or RecentArrays()
        self.names: set[Name] = set()
        """What the user's code in the values can reach."""
        self.texts: list[str] = []
        """Their strings and paths."""
        self.shared: list[SharedContents] = []
        """Their arrays in shared memory."""
        self.handles: list[Any] = []
        """Their parts that count by class alone, such as locks and files."""
        self.opaque: list[type] = []
        """The classes of those handles that may well hold data, such as a generator or a model in native code."""
        self.files: list[str] = []
        """The files from which they read their data when it is needed."""
        self.docstrings: list[Any] = []
        self.reads_docstrings = self.reads_environment = self.reads_argv = False
        self._keys: list[Any] = []
        self._known: dict[int, tuple[Any, bytes]] = {}  # It keeps each object, whose address could be reused.

    def of(self, value: object) -> bytes:
        """Returns 16 bytes."""
        node = self._open(value)
        return node if isinstance(node, bytes) else self._hash_tree(value, node)

    def order(self) -> bytes:
        """A hash of the order of the dicts in `arguments`. It is empty if none has several keys."""
        return self.of(self._keys[:])[:8] if self._keys else b""

    def _hash_tree(self, obj: object, node: _Node) -> bytes:
        """It uses no recursion, so the value may be far deeper than a pickle."""
        known, depths, stack = self._known, {id(obj): 0}, list[tuple[Any, _Node]]()
        while True:
            parts, hashes, ordered = node
            for part in parts:
                if type(part) in ATOMS:
                    hashes.append(marshal.dumps(part, MARSHAL_VERSION))
                    if type(part) is str:
                        self.texts.append(part)
                elif id(part) in known:
                    hashes.append(known[id(part)][1])
                elif id(part) in depths:  # It leads back to an object that is being hashed.
                    hashes.append(b"^%d;" % (len(stack) - depths[id(part)]))
                elif isinstance(inner := self._open(part), bytes):
                    hashes.append(b"#" + inner)
                    known[id(part)] = part, hashes[-1]
                elif len(stack) == _DEEPEST:
                    raise RecursionError(f"a {type(part).__name__} in it pickles as ever more new objects")
                else:
                    stack.append((obj, node))
                    obj, node, depths[id(part)] = part, inner, len(stack)
                    break
            else:
                digest = xxh3_128_digest(b"".join(hashes if ordered else sorted(hashes)))
                if not stack:
                    return digest
                known[id(obj)] = obj, (digest := b"#" + digest)
                del depths[id(obj)]
                obj, node = stack.pop()
                node[1].append(digest)

    def _open(self, obj: Any) -> _Node | bytes:
        """An object whose parts are all `SCALARS`, as most items' are, is hashed at once."""
        cls: Any = type(obj)
        if cls in SCALARS:
            digest, text = hash_scalar(obj)
            if text:
                self.texts.append(text)
            return digest
        if cls is tuple or cls is list:
            parts, label = obj, b"tuple" if cls is tuple else b"list"
        elif cls is set or cls is frozenset:
            # Members that lead to each other get the same hashes only if they are visited in the same order.
            members = obj if ATOMS.issuperset(map(type, obj)) else sorted(obj, key=_own_atoms)
            return iter(members), [cls.__name__.encode()], False
        elif cls is dict and self.arguments:
            self._keys += obj if len(obj) > 1 else ()
            if not _ONLY_STR.issuperset(map(type, obj)):
                return iter(obj.items()), [b"dict"], False
            parts, label = [*(keys := sorted(obj)), *map(obj.__getitem__, keys)], b"dict"
        else:
            parts, label = _parts_function(cls)(self, obj), b"object"
        classes = {*map(type, parts)}
        if not classes <= SCALARS:
            return iter(parts), [label], True
        if str in classes:
            self.texts += [each for each in parts if type(each) is str]
        if PosixPath in classes:
            parts = [self._open_path(each) if type(each) is PosixPath else each for each in parts]
        return xxh3_128_digest(label + marshal.dumps(parts, MARSHAL_VERSION))

    def _open_path(self, path: PosixPath) -> list[str]:
        """Its text is in a list, which no atom can be taken for."""
        self.texts.append(text := text_of_path(path))
        return [text]


def hash_scalar(value: Any) -> tuple[bytes, str]:
    """The hash of one of the `SCALARS`, and its text if it has one. The commonest items need no `Fingerprinter`."""
    if type(value) is PosixPath:
        return xxh3_128_digest(b"path" + marshal.dumps(text := text_of_path(value), MARSHAL_VERSION)), text
    text = value if type(value) is str else ""
    return xxh3_128_digest(b"atom" + marshal.dumps(value, MARSHAL_VERSION)), text


def paths_in(item: object) -> Sequence[str]:
    """The item's texts that could name files."""
    (notes := Fingerprinter(arguments=True)).of(item)
    return possible_paths(notes.texts)


# Each of these gives the parts of one kind of object. Names are bytes, so that they are not taken for texts.


def _class(notes: Fingerprinter, cls: type) -> tuple[Any, ...]:
    if is_users(cls.__module__):
        notes.names.add(cls)
    return b"class", _name_of(cls)


def _module(notes: Fingerprinter, module: types.ModuleType) -> tuple[Any, ...]:
    if (name := naming.name_of_module(module)) is None:  # It was loaded by its path.
        variables = attributes_of(module).items()
        return b"module", _attributes({key: each for key, each in variables if not key.startswith("__")})
    if is_users(name):
        notes.names.add((name,))
    return b"module", name.encode()


def _function(notes: Fingerprinter, function: types.FunctionType) -> tuple[Any, ...]:
    if not is_users(function.__module__) and naming.is_importable(function):
        notes.reads_environment |= function in _READERS_OF_ENVIRONMENT
        return b"function", _name_of(function)
    if naming.is_dispatcher(function):
        return b"dispatcher", dict(vars(function)["registry"])
    home = naming.home_of(function)
    if home and is_users(home):
        notes.names |= names_in(function.__code__, home)
    notes.docstrings.append(function.__doc__)
    carried = {} if home else naming.globals_of(function)
    state = function.__defaults__, function.__kwdefaults__, function.__closure__, _attributes(vars(function))
    return _name_of(function), function.__code__, state, _attributes(carried)


def _code(notes: Fingerprinter, code: types.CodeType) -> tuple[Any, ...]:
    notes.reads_docstrings |= "__doc__" in code.co_names or "getdoc" in code.co_names
    notes.reads_argv |= not libraries.READ_ARGV.isdisjoint(code.co_names)
    return meaning_of(code)


def _environment(notes: Fingerprinter, _: object) -> tuple[Any, ...]:
    notes.reads_environment = True
    return (b"environment",)


def _member(_: Fingerprinter, member: enum.Enum) -> tuple[Any, ...]:
    own = {name: value for name, value in attributes_of(member).items() if not name.endswith("_")}
    return type(member), member.name and member.name.encode(), member.value, _attributes(own)


def _path(notes: Fingerprinter, path: os.PathLike[Any]) -> tuple[Any, ...]:
    with contextlib.suppress(Exception):  # Some stand for a path only at times.
        notes.texts.append(os.fsdecode(path))
    return _object(notes, path)


def _array(notes: Fingerprinter, array: Any) -> tuple[Any, ...]:
    numpy = sys.modules["numpy"]
    plain, dtype = numpy.ndarray.view(array, numpy.ndarray), array.dtype
    if dtype.hasobject or _has_texts(dtype):
        contents: Any = plain.ravel().tolist()
    elif is_shared_memory(array):
        notes.shared.append(shared := notes.recent.contents_of(array))
        contents = shared.digest if notes.memmaps or memmap_under(array) is None else None
    else:
        contents = hash_of_array(plain)
    layout = repr((dtype if dtype.names else dtype.str, plain.shape)).encode()
    if type(array) in (numpy.ndarray, numpy.memmap):
        return layout, contents
    extras = _attributes(without_mapping(attributes_of(array)))
    return type(array), layout, contents, extras


def _has_texts(dtype: Any) -> bool:
    return any(_has_texts(dtype[name].base) for name in dtype.names) if dtype.names else dtype.kind == "U"


def _record(notes: Fingerprinter, record: Any) -> tuple[Any, ...]:
    return type(record), *_array(notes, sys.modules["numpy"].asarray(record))


def _arrow_array(notes: Fingerprinter, array: Any) -> tuple[Any, ...]:
    """Its pickle packs the strings into a buffer, so they are noted here. pandas keeps its strings in these."""
    values = getattr(array, "dictionary", array)
    if notes.arguments and str(values.type) in ("string", "large_string", "string_view"):
        notes.texts += filter(None, values.to_pylist())
    return _object(notes, array)


def _polars(notes: Fingerprinter, table: Any) -> tuple[Any, ...]:
    """The same for a DataFrame or a Series of polars."""
    for column in table.get_columns() if hasattr(table, "get_columns") else [table]:
        if notes.arguments and str(column.dtype).startswith(("String", "Categorical", "Enum")):
            notes.texts += filter(None, column.to_list())
    return _object(notes, table)


def _tensor(_: Fingerprinter, tensor: Any) -> tuple[Any, ...]:
    """A tensor's pickle has the address of its storage in it."""
    torch, plain = sys.modules["torch"], tensor.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    flat = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    return type(tensor), tuple(tensor.shape), str(tensor.dtype).encode(), tensor.requires_grad, flat


def _handle(notes: Fingerprinter, obj: Any) -> tuple[Any, ...]:
    if notes.thorough and (state := _state_of_handle(notes, obj)) is not None:
        return state
    notes.handles.append(obj)
    if is_instance(obj, "contextvars", "ContextVar"):
        return type(obj), obj.get(None)
    if is_instance(obj, "multiprocessing.sharedctypes", "SynchronizedBase"):
        return type(obj), bytes(obj.get_obj())
    attributes, contents = attributes_of(obj), _contents(notes, obj, suspect=False)
    if is_users(type(obj).__module__):  # A subclass of `Thread` may hold settings, for example.
        public = {key: each for key, each in attributes.items() if key[:1] != "_"}
        return type(obj), _attributes(public), *contents
    return type(obj), attributes.get("__wrapped__"), *contents


def _contents(notes: Fingerprinter, obj: object, *, suspect: bool) -> tuple[Any, ...]:
    """Of an object that has no pickle."""
    try:
        return unpicklable.contents_of(obj, suspect=suspect) if notes.thorough else ()
    except unpicklable.Opaque:
        notes.opaque.append(type(obj))
        return ()


def _state_of_handle(notes: Fingerprinter, obj: Any) -> tuple[Any, ...] | None:
    """The packages of handles have data too, such as the output of a command."""
    cls, synchronized = type(obj), is_instance(obj, "multiprocessing.sharedctypes", "SynchronizedArray")
    memory = obj.get_obj() if synchronized else obj
    if any(is_instance(memory, *each) for each in _SHARED_MEMORY) and not getattr(obj, "closed", False):
        notes.shared.append(shared := notes.recent.contents_of(memory))
        return cls, shared.digest
    if is_instance(obj, "threading", "local"):
        return cls, _attributes(vars(obj))
    with contextlib.suppress(Exception):
        if is_instance(obj, "multiprocessing.managers", "BaseProxy"):
            return cls, obj._getvalue()  # noqa: SLF001
        # The pickles of these packages' objects hold a descriptor, a random name or a whole queue of tasks.
        if package_of(cls) not in ("mpqueue", "multiprocessing", "tempfile") or dataclasses.is_dataclass(obj):
            pickle.dumps(obj)
            return _object(notes, obj)
    return None


def _cache(notes: Fingerprinter, cached: Any) -> tuple[Any, ...]:
    """What a function of the user's has cached counts, since workers inherit it."""
    parts = type(cached), cached.__wrapped__
    if not (notes.thorough and is_users(str(cached.__module__)) and cached.cache_info().currsize):
        return parts
    return *parts, [each for each in gc.get_referents(cached) if each is not vars(cached)]


def _open_dataset(notes: Fingerprinter, manager: Any) -> tuple[Any, ...]:
    """xarray's pickle of an open file has a UUID in it, and none of the file's data."""
    state = attributes_of(manager)
    notes.files += [
        os.fsdecode(each) for each in state.get("_args", ()) if isinstance(each, str | os.PathLike)
    ]
    return type(manager), *map(state.get, ("_opener", "_args", "_kwargs"))


def _object(notes: Fingerprinter, obj: object) -> tuple[Any, ...]:
    """What it would pickle, and what that would hide."""
    cls = type(obj)
    if not notes.arguments and (is_generator(obj) or naming.is_hidden_generator(obj)):
        return (cls,)
    if notes.thorough and is_instance(obj, "ctypes", "Array") and is_shared_memory(obj):
        return _handle(notes, obj)
    try:
        reduce = copyreg.dispatch_table.get(cls)
        reduction: Any = reduce(obj) if reduce else obj.__reduce_ex__(5)
    except Exception:
        notes.handles.append(obj)
        attributes, hidden = attributes_of(obj), _hidden(notes, obj, attributes_of(obj))
        suspect = not hidden and (not attributes or kind_of(cls) is Kind.NATIVE)
        return cls, _attributes(attributes), *hidden, *_contents(notes, obj, suspect=suspect)
    if isinstance(reduction, str):
        return cls, reduction.encode(), attributes_of(obj).get("__wrapped__"), *_hidden(notes, obj, None)
    parts: tuple[Any, ...] = reduction if len(reduction) == 5 else (*reduction, None, None, None)[:5]
    make, arguments, state, members, entries = parts
    hidden = _hidden(notes, obj, state) if notes.thorough or callable(obj) else ()
    if make is _NEW and len(arguments) == 1 and type(state) is dict and members is entries is None:
        # It is a plain instance, whose parts may all be atoms.
        return _class(notes, cls) + _attributes(state) + hidden
    state = _attributes(state) if type(state) is dict else [state]
    return make, arguments, state, members and [*members], entries and [*entries], *hidden


def _hidden(notes: Fingerprinter, obj: object, state: Any) -> tuple[Any, ...]:
    """What a pickle with this state leaves out: attributes of the user's, or the user's code in a wrapper."""
    cls: Any = type(obj)
    if is_users(cls.__module__):
        if not (notes.thorough and _has_own_pickle(cls)):
            return ()
        shown = state if type(state) is dict else {}
        left = {
            name: each for name, each in fields_of(obj, slots_of(cls)).items() if shown.get(name) is not each
        }
        return (_attributes(left),) if left else ()
    if not callable(obj) or package_of(cls) in sys.stdlib_module_names or not _has_own_pickle(cls):
        return ()
    code = libraries.wrapped_code(obj)
    if notes.arguments:  # The key of an item stays as it is, and the code counts in the item's basis.
        notes.names.update(
            each if isinstance(each, type) else (each.__module__, each.__name__) for each in code
        )
    return (*code,) if notes.thorough else ()


@functools.lru_cache(maxsize=256)
def _has_own_pickle(cls: type) -> bool:
    hooks = "__reduce__", "__reduce_ex__", "__getstate__"
    is_native = not cls.__flags__ & _HEAP_TYPE
    return (
        is_native
        or cls in copyreg.dispatch_table
        or any(h in vars(c) for c in cls.__mro__[:-1] for h in hooks)
    )


def _validator(_: Fingerprinter, validator: Any) -> tuple[Any, ...]:
    return type(validator), libraries.without_addresses(validator.__reduce__()[1])


_SHARED_MEMORY = ("ctypes", "Array"), ("mmap", "mmap"), ("multiprocessing.shared_memory", "SharedMemory")
_HEAP_TYPE = 1 << 9
_NEW = vars(copyreg)["__newobj__"]
Parts = Callable[[Fingerprinter, Any], Collection[Any]]


def _name_of(obj: Any) -> bytes:
    return f"{obj.__module__}:{obj.__qualname__}".encode()


def _attributes(attributes: dict[Any, Any]) -> tuple[Any, ...]:
    label, names = _layout_of(tuple(attributes))
    return label, *map(attributes.__getitem__, names)


@functools.lru_cache(maxsize=256)
def _layout_of(names: tuple[Any, ...]) -> tuple[bytes, list[Any]]:
    """A label for the names of an object's attributes, and those names in a fixed order."""
    ordered = sorted({*names} - libraries.ADDRESSES, key=repr)
    return repr(ordered).encode(), ordered


def _own_atoms(obj: object) -> bytes:
    return marshal.dumps(
        [each for each in attributes_of(obj).values() if type(each) in ATOMS], MARSHAL_VERSION
    )


def _cell(_: Fingerprinter, cell: types.CellType) -> tuple[Any, ...]:
    try:
        return b"cell", cell.cell_contents
    except ValueError:
        return (b"empty cell",)


def _buffer(_: Fingerprinter, buffer: Any) -> tuple[Any, ...]:
    view = memoryview(buffer)
    return type(buffer), view.format.encode(), xxh3_128_digest(view if view.c_contiguous else view.tobytes())


def _bytes_of_number(number: Any) -> Any:
    """A long double has padding, which holds anything."""
    return str(number).encode() if number.dtype.char in "gG" else number.tobytes()


def _held(*names: str) -> Parts:
    return lambda _, obj: (type(obj), *(getattr(obj, name, None) for name in names))


_PARTS: dict[type, Parts] = {
    dict: lambda _, each: (b"dict", [*each], [*each.values()]),
    object: lambda _, each: (b"sentinel", repr(naming.variable_of(each)).encode()),
    type(os.environ): _environment,
    types.CellType: _cell,
    weakref.ref: lambda _, each: (b"weak", each() if each.__callback__ is None else None),
    types.CodeType: _code,
    struct.Struct: _held("format"),
    types.MappingProxyType: lambda _, each: (b"proxy", dict(each)),
    types.MethodType: _held("__func__", "__self__"),
    functools.cached_property: _held("func"),
    **dict.fromkeys((staticmethod, classmethod), _held("__func__")),
    **dict.fromkeys((bytearray, memoryview, pickle.PickleBuffer), _buffer),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), lambda _, each: (type(each), [*each])),
}
_BY_KIND: dict[Kind, Parts] = {
    Kind.CLASS: _class,
    Kind.MODULE: _module,
    Kind.FUNCTION: _function,
    Kind.CACHE: _cache,
    Kind.HANDLE: _handle,
}
_BY_BASE: list[tuple[str, str, Parts]] = [
    ("contextvars", "ContextVar", _handle),
    ("threading", "local", _handle),
    ("types", "LazyImportType", lambda _, each: (b"lazy", repr(target_of(each)).encode())),
    ("enum", "Enum", _member),
    ("builtins", "property", _held("fget", "fset", "fdel")),
    ("builtins", "set", lambda _, each: (type(each), {*each}, _attributes(attributes_of(each)))),
    ("builtins", "frozenset", lambda _, each: (type(each), {*each}, _attributes(attributes_of(each)))),
    ("pathlib", "PurePath", lambda notes, path: (*_class(notes, type(path)), str(path))),
    ("os", "PathLike", _path),
    ("numpy", "ndarray", _array),
    ("numpy", "number", lambda _, each: (b"number", each.dtype.str.encode(), _bytes_of_number(each))),
    ("numpy", "str_", lambda _, each: (type(each), str(each))),
    ("numpy", "void", _record),
    ("pyarrow", "Array", _arrow_array),
    ("polars", "Series", _polars),
    ("polars", "DataFrame", _polars),
    ("torch", "Tensor", _tensor),
    ("xarray.backends", "CachingFileManager", _open_dataset),
    ("spacy.tokens", "Doc", lambda _, each: (type(each), each.to_bytes(exclude=["strings"]))),
    ("pydantic_core", "SchemaValidator", _validator),
    ("pydantic_core", "SchemaSerializer", _validator),
    *((module, name, _held(*state)) for (module, name), state in libraries.STATE.items()),
]


@functools.lru_cache(maxsize=256)
def _parts_function(cls: type) -> Parts:
    if parts := _PARTS.get(cls):
        return parts
    for module, name, parts in _BY_BASE:
        if issubclass(cls, getattr(sys.modules.get(module), name, ())):
            return parts
    return _BY_KIND.get(kind_of(cls), _object)
