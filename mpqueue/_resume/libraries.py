"""What resuming has to know of libraries: where they hold the user's code, and which of their pickles mislead."""

from __future__ import annotations

import builtins
import functools
import gc
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from .._codec.modules import is_users
from .._codec.values import ATOMS
from .._state.libraries.loading import attempt, loaded
from .stamps import texts_in

STATE = {
    ("numba.core.dispatcher", "Dispatcher"): ("py_func", "targetoptions"),
    ("scipy.spatial", "cKDTree"): ("data", "leafsize", "boxsize", "indices"),
    ("xarray.backends.locks", "SerializableLock"): (),
    ("dask.utils", "SerializableLock"): (),
    ("spacy.vocab", "Vocab"): ("vectors", "lookups", "lex_attr_getters", "get_noun_chunks"),
    ("pydantic.type_adapter", "TypeAdapter"): ("_type", "_config"),
    ("pydantic._internal._decorators", "Decorator"): ("cls_var_name", "func", "info"),
    ("pydantic._internal._validate_call", "ValidateCallWrapper"): ("function", "__pydantic_validator__"),
    ("typing", "ForwardRef"): ("__forward_arg__",),
}
"""The attributes that stand in for a pickle that has a UUID, an address, a cache or the order of a set in it."""

ADDRESSES = {"_stop_words_id"}
"""The attributes that hold an `id`, as this one of scikit-learn's text vectorizers does."""

_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__qualname__", "__doc__", "__firstlineno__", "__signature__"),
    *("__static_attributes__", "__slotnames__", "_abc_impl", "_value2member_map_", "__classdictcell__"),
    *("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__"),
    *("__abstractmethods__", "__dataclass_params__", "_member_names_", "_member_type_", "_new_member_"),
    *("_use_args_", "_value_repr_", "_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__", "__mapper__"),
    *("__pydantic_complete__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}

READ_ARGV = {"parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args"}
READ_ARGV |= {"docopt", "get_current_context"}
"""Code that has one of these names reads the command line without naming `sys.argv`."""

_TOOLS = (
    *("mpqueue", "_pytest", "pytest", "pluggy", "xdist", "hypothesis", "coverage", "IPython", "ipykernel"),
    *("debugpy", "pydev", "_pydev", "cloudpickle", "loguru", "distributed", "__mp_main__"),
)
"""They hold the user's code in order to run it or to show it, and no job calls it through them."""
_CONTAINERS = {"builtins", "collections", "functools", "types", "weakref", "ctypes", "_ctypes"}
_DEAD_ENDS = (types.ModuleType, types.FrameType, types.GeneratorType, type(functools.cache(abs)))
_DEEPEST_REGISTRY, _DEEPEST_WRAPPER = 12, 4


def is_bookkeeping(name: str, value: object) -> bool:
    """Whether an entry of a class follows from its other entries or its place in a file, or changes with use."""
    return name in _BOOKKEEPING or (name in ("__hash__", "__slots__") and not value)


def is_setting(module: str, name: str, value: object) -> bool:
    """Whether a library's variable may hold the user's own choice: a plain value, a patch, or the environment."""
    if module == "sys" or name.startswith("_"):
        return False
    if type(value) is types.FunctionType:
        return module in ("os", "posixpath") or is_users(value.__globals__.get("__name__", ""))
    return type(value) in ATOMS or type(value) is type(os.environ)


def precisions() -> dict[str, object]:
    """Settings that jobs get from the caller, by their labels. A default is `None`, as if nothing were loaded."""
    decimals = attempt(lambda: ((context := loaded("decimal").getcontext()).prec, context.rounding))
    dtype = attempt(lambda: str(loaded("torch").get_default_dtype()))
    return {
        "the decimal context": None if decimals == (28, "ROUND_HALF_EVEN") else decimals,
        "jax_enable_x64": attempt(lambda: loaded("jax").config.jax_enable_x64) or None,
        "PyTorch's default dtype": None if dtype == "torch.float32" else dtype,
    }


def registered_code() -> list[Any]:
    """The user's functions and classes that libraries have taken, and may call by a name or a type."""
    modules = [
        each for name, each in list(sys.modules.items()) if _is_third_party(name) and not is_users(name)
    ]
    namespaces = [each for each in gc.get_referents(*modules) if type(each) is dict]
    return _users_code_in(gc.get_referents(*namespaces), _DEEPEST_REGISTRY, classes=True)


def wrapped_code(wrapper: object) -> list[Any]:
    """The user's functions and classes that a library's object holds, whether or not its pickle shows them."""
    return _users_code_in(gc.get_referents(wrapper), _DEEPEST_WRAPPER, classes=False)


def _users_code_in(level: Iterable[Any], depth: int, *, classes: bool) -> list[Any]:
    """It runs no code of the objects, and looks into libraries' own classes only if `classes` says so."""
    found: dict[int, Any] = {}
    seen, homes = {id(sys.modules), id(vars(builtins))}, dict[int, str]()
    is_own = functools.cache(is_users)
    for _ in range(depth):
        entered = []
        for obj in filter(gc.is_tracked, level):
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            cls = type(obj)
            if cls is types.FunctionType:
                if is_own(str(obj.__globals__.get("__name__"))):
                    found[id(obj)] = obj
                elif obj.__closure__ and (_is_third_party(home := str(obj.__module__)) or is_own(home)):
                    entered += obj.__closure__
            elif cls is dict:
                entered += [obj] * ("__builtins__" not in obj)
            elif issubclass(cls, type):
                if is_own(home := _module_of(obj)):
                    found[id(obj)] = obj
                elif classes and _is_third_party(home):
                    entered.append(obj)
            elif is_own(home := homes.get(id(cls)) or homes.setdefault(id(cls), _module_of(cls))):
                found[id(cls)] = cls
            elif (home in _CONTAINERS or _is_third_party(home)) and not issubclass(cls, _DEAD_ENDS):
                entered.append(obj)
        level = gc.get_referents(*entered)
    return sorted(found.values(), key=lambda each: each.__qualname__)


def _module_of(cls: type) -> str:
    """Without asking its metaclass."""
    try:
        module = vars(type)["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


@functools.lru_cache(maxsize=16384)
def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names and not module.startswith(_TOOLS)


def sources_of_settings(cls: type) -> tuple[list[str], list[str]]:
    """For a class of pydantic-settings: the variables of the environment that it reads, and its files."""
    if not issubclass(cls, getattr(sys.modules.get("pydantic_settings"), "BaseSettings", ())):
        return [], []
    config, fields = vars(cls)["model_config"], vars(cls).get("__pydantic_fields__", {})
    names = [config.get("env_prefix", "") + name for name in fields]
    names += [each.validation_alias for each in fields.values() if type(each.validation_alias) is str]
    names += [name + (config.get("env_nested_delimiter") or "") for name in names]
    files = [config.get(f"{kind}_file") for kind in ("env", "json", "toml", "yaml")]
    return [*names, *map(str.upper, names)], [text for each in files for text in texts_in(each)]


def without_addresses(schema: Any) -> Any:
    """A schema of pydantic, whose references end with the address of a class."""
    if type(schema) is dict:
        return {
            key: without_addresses(each) for key, each in schema.items() if key not in ("ref", "schema_ref")
        }
    return [*map(without_addresses, schema)] if type(schema) in (list, tuple) else schema
