"""The process-wide settings that a job sees as its caller had them, and how each is read and written.

Values name a library's classes and constants rather than hold them, because unpickling those would import it.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import operator
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._codec import lazy_imports
from ..._tuples import NamedTuple
from ..attributes import MISSING
from .loading import attempt, loaded

Check = Callable[[], bool]


class SettingsRow(NamedTuple):
    """Settings that live in one module. `read`, `write` and `watch` take that module first."""

    module: str
    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], object]
    """Sets one key to a value."""
    watch: Callable[[Any], Check] | None = None
    """Makes a cheap check that holds until the row changes. Without one, the row is read each time."""
    removable: bool = False
    """Whether `write` takes `MISSING`, to remove a key."""
    merge: Callable[[Any, Any, Any], Any] | None = None
    """Combines a key's value in the worker with the caller's old and new ones. Without it, the new one wins."""
    can_be_missed: bool = False
    """Whether a change can slip past the check, so that only a thorough reading sees it."""


def _while_equal(get: Callable[[], object]) -> Check:
    before = get()
    return lambda: get() == before


def _until_replaced(get: Callable[[], object]) -> Check:
    before = get()
    return lambda: get() is before


def _attributes(module: str, *names: str) -> SettingsRow:
    """Variables of a module, of which a given version may have only some."""

    def read(module: ModuleType) -> dict[str, Any]:
        return {name: _detached(vars(module)[name]) for name in names if name in vars(module)}

    def watch(module: ModuleType) -> Check:
        namespace = vars(module)
        get = operator.itemgetter(*(name for name in names if name in namespace), "__name__")
        before = get(namespace)
        return lambda: get(namespace) == before

    return SettingsRow(module, read, setattr, watch)


def _accessors(module: str, getter: str, setter: str) -> SettingsRow:
    """One value behind a pair of functions."""
    return SettingsRow(
        module,
        lambda module: {"value": getattr(module, getter)()},
        lambda module, _, value: getattr(module, setter)(value),
        lambda module: _while_equal(getattr(module, getter)),
    )


def _unwatched(_: object) -> Check:
    """For a row that is slow to read and rarely changes."""
    return always_holds


def always_holds() -> bool:
    return True


def _detached(value: Any) -> Any:
    """The value in a form that later edits do not reach, and that needs no library's enumeration."""
    if isinstance(value, enum.Enum):
        return value.value
    return value.copy() if type(value) in (list, dict) else value


def _all_detached(values: dict[str, Any]) -> dict[str, Any]:
    return {key: _detached(value) for key, value in values.items()}


# The process and the interpreter


def _read_environment(os: ModuleType) -> dict[str, str]:
    # The dict inside is copied in one step, which no thread can disturb. Tests may replace `os.environ` by a dict.
    variables = getattr(os.environ, "_data", os.environ).copy()
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}


def _write_environment(os: ModuleType, name: str, value: str) -> None:
    if value is MISSING:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _watch_environment(os: ModuleType) -> Check:
    # One flat list of the names and values compares faster than the dict itself.
    before = gc.get_referents(os.environ._data)  # noqa: SLF001
    return lambda: gc.get_referents(os.environ._data) == before  # noqa: SLF001


def _read_time_zone(time: ModuleType) -> dict[str, Any]:
    # Some builds of Python have no `tzset`, and there the zone cannot change.
    return {"zone": (os.environ.get("TZ"), time.tzname, time.timezone)} if hasattr(time, "tzset") else {}


def _watch_time_zone(time: ModuleType) -> Check:
    names = time.tzname  # Each `tzset` makes a new tuple.
    return lambda: time.tzname is names


def _read_umask(_: object) -> dict[str, int]:
    """`os.umask` reads only by setting, which would give another thread's new file the wrong mode."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return {"value": int(status.read(256).partition(b"\nUmask:")[2].split()[0], 8)}
    return {}


def _watch_arguments(sys: ModuleType) -> Check:
    before = sys.argv[:]
    return lambda: sys.argv == before


def _read_lazy_submodules(_: object) -> dict[str, None]:
    return dict.fromkeys(name for name in lazy_imports.pending().copy() if "." in name)


def _watch_lazy_submodules(sys: ModuleType) -> Check:
    if not hasattr(sys, "lazy_modules"):
        return always_holds
    return functools.partial(operator.eq, lazy_imports.pending(), lazy_imports.pending().copy())


# Warnings


class _ByName(type):
    """The type of a stand-in for a category of warnings, which matches any class of the same module and name."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _class_name(cls) in map(_class_name, subclass.__mro__)


def _class_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__


def _category(module: str, name: str) -> type:
    # The script's classes are matched by name, because it may define them again.
    found = vars(home).get(name) if module != "__main__" and (home := loaded(module)) else None
    return found if isinstance(found, type) else _ByName(name, (Warning,), {"__module__": module})


# From Python 3.14, a context can have filters of its own.
_filters: Callable[[], Any] = getattr(
    warnings, "_get_filters", functools.partial(getattr, warnings, "filters")
)


def _read_filters(_: object) -> dict[str, Any]:
    filters = [
        (action, message, _class_name(category), module, line)
        for action, message, categories, module, line in list(_filters())
        # `simplefilter` takes whatever `issubclass` does.
        for category in (
            categories if type(categories) is tuple else getattr(categories, "__args__", [categories])
        )
    ]
    return {"filters": filters}


def _write_filters(warnings: ModuleType, _: str, filters: list[Any]) -> None:
    resolved = [
        (action, text, _category(*name), module, line) for action, text, name, module, line in filters
    ]
    warnings.resetwarnings()  # This also makes modules forget which warnings they have shown.
    _filters().extend(resolved)


def _watch_filters(_: object) -> Check:
    before = _filters()[:]
    return lambda: _filters() == before


def _merge_filters(current: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    """Keep the worker's own filters, each ahead of the filter that it was ahead of.

    Many libraries add a filter when the caller imports them, which must not undo an initializer's.
    """
    merged, place = list(new), len(new)
    for entry in reversed(current):
        if entry in new:
            place = merged.index(entry)
        elif entry not in old:
            merged.insert(place, entry)
    return merged


# Logging


def _read_levels(logging: ModuleType) -> dict[str | None, Any]:
    """Each logger that is not in its first state, and under `None` the level of `logging.disable`."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {None: logging.root.manager.disable} | {
        logger.name: (logger.level, logger.disabled)
        for logger in loggers
        if isinstance(logger, logging.Logger) and (logger.level or logger.disabled)
    }


def _write_level(logging: Any, name: str | None, value: Any) -> None:
    if name is None:
        logging.disable(value)
    else:
        logger = logging.getLogger(name)
        level, logger.disabled = (logging.NOTSET, False) if value is MISSING else value
        logger.setLevel(level)


def _watch_levels(logging: ModuleType) -> Check:
    """`logging.disable`, and `setLevel` on any logger, empty the root's cache, and so drop a marker left in it."""
    cache = logging.root._cache  # noqa: SLF001
    marker = cache.setdefault(__name__, object())
    return lambda: cache.get(__name__) is marker


# Decimal

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def _read_decimal(decimal: ModuleType) -> dict[str, Any]:
    context = decimal.getcontext()
    traps = {signal.__name__: bool(trapped) for signal, trapped in context.traps.items()}
    return {field: getattr(context, field) for field in _DECIMAL_FIELDS} | traps


def _write_decimal(decimal: ModuleType, key: str, value: object) -> None:
    if key in _DECIMAL_FIELDS:
        setattr(decimal.getcontext(), key, value)
    else:
        decimal.getcontext().traps[getattr(decimal, key)] = value


def _watch_decimal(decimal: ModuleType) -> Check:
    fields, context = operator.attrgetter(*_DECIMAL_FIELDS, "traps"), decimal.getcontext
    # The whole copy is kept, because its traps point into it and do not keep it alive.
    copy = context().copy()
    return lambda: fields(context()) == fields(copy)


# NumPy


def _write_error_mode(numpy: ModuleType, key: str, value: object) -> None:
    if key == "call":
        numpy.seterrcall(value)
    else:
        numpy.seterr(**{key: value})


def _write_print_option(numpy: ModuleType, key: str, value: object) -> None:
    # Every call resets the formatter unless it is given again.
    numpy.set_printoptions(**numpy.get_printoptions() | {key: value})


# Pillow

_CODE_REGISTRIES = ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS")
_NAME_REGISTRIES = ("EXTENSION", "MIME")

_overridden: dict[tuple[str, str], Any] = {}
"""Pillow's own entries that a plugin has replaced here."""


def _is_from_pillow(entry: object) -> bool:
    parts = entry if type(entry) is tuple else [entry]
    return all(part is None or str(getattr(part, "__module__", "")).startswith("PIL.") for part in parts)


def _read_plugins(image: ModuleType) -> dict[tuple[str, str], Any]:
    """The code that others have registered, and all extensions and MIME types, since these show no origin."""
    found = {
        (registry, name): entry
        for registry in _CODE_REGISTRIES + _NAME_REGISTRIES
        for name, entry in getattr(image, registry).copy().items()
        if registry in _NAME_REGISTRIES or not _is_from_pillow(entry)
    }
    # The first format that accepts a file opens it, so each plugin also has the formats that come before it.
    order = image.ID[:]
    return found | {("ID", name): order[:at] for at, name in enumerate(order) if ("OPEN", name) in found}


def _write_plugin(image: Any, key: tuple[str, str], value: Any) -> None:
    kind, name = key
    registry = getattr(image, kind)
    if value is MISSING:
        _remove_plugin(image, key)
    elif kind == "ID":
        ahead = [each for each in registry if each in value]
        registry[:] = [*ahead, name, *(each for each in registry if each != name and each not in value)]
    else:
        if kind in _CODE_REGISTRIES:
            if loaded(image.__name__):  # Pillow's plugins cannot be imported in the middle of its own import.
                image.init()  # If they were loaded later, they would replace this entry.
            if name in registry and _is_from_pillow(registry[name]):
                _overridden[key] = registry[name]
        registry[name] = value


def _remove_plugin(image: ModuleType, key: tuple[str, str]) -> None:
    kind, name = key
    registry = getattr(image, kind)
    if key in _overridden:
        registry[name] = _overridden.pop(key)
    elif kind == "ID":
        registry[:] = [each for each in registry if each != name or name in image.OPEN]
    elif kind in _CODE_REGISTRIES:
        registry.pop(name, None)
    else:
        # The name stays while its format does, because Pillow registers its own only once.
        image_format = registry.get(name) if kind == "EXTENSION" else name
        if image_format not in image.OPEN and image_format not in image.SAVE:
            registry.pop(name, None)


def _watch_plugins(image: ModuleType) -> Check:
    # One flat list of the entries compares in a quarter of the time that the dicts themselves take.
    registries = operator.attrgetter("ID", *_CODE_REGISTRIES, *_NAME_REGISTRIES)(image)
    return _while_equal(functools.partial(gc.get_referents, *registries))


# pandas


def _read_pandas(pandas: ModuleType) -> dict[str, Any]:
    """`get_option` would warn of each deprecated option."""
    config = pandas._config.config  # noqa: SLF001
    return {
        key: _detached(functools.reduce(operator.getitem, key.split("."), config._global_config))  # noqa: SLF001
        for key in list(config._registered_options)  # noqa: SLF001
    }


def _write_pandas(pandas: ModuleType, key: str, value: object) -> None:
    # A library that only the caller has may add options.
    if key in pandas._config.config._registered_options:  # noqa: SLF001
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The caller has been told already if the option is deprecated.
            pandas.set_option(key, value)


def _watch_pandas(pandas: ModuleType) -> Check:
    def copy(tree: dict[str, Any]) -> dict[str, Any]:
        return {key: copy(value) if type(value) is dict else value for key, value in tree.copy().items()}

    options = pandas._config.config._global_config  # noqa: SLF001
    return functools.partial(operator.eq, options, copy(options))


# Matplotlib

_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


def _read_matplotlib(matplotlib: ModuleType) -> dict[str, Any]:
    """All but what would open windows in a worker. The methods of `rcParams` itself would import pyplot."""
    parameters = _all_detached(dict(dict.items(matplotlib.rcParams)))
    del parameters["interactive"]
    if str(parameters.get("backend")).lower() not in _FILE_BACKENDS:
        parameters.pop("backend", None)
    return parameters


def _write_matplotlib(matplotlib: ModuleType, key: str, value: object) -> None:
    if key == "backend":
        matplotlib.use(value)
    else:
        matplotlib.rcParams[key] = value


def _watch_matplotlib(matplotlib: ModuleType) -> Check:
    before = {
        key: value[:] if type(value) is list else value for key, value in dict.items(matplotlib.rcParams)
    }
    return functools.partial(dict.__eq__, matplotlib.rcParams, before)


# JAX


def _read_jax(jax: ModuleType) -> dict[str, Any]:
    """With what context managers have set. The device comes last, since to look one up fixes some of the others."""
    values = _all_detached(jax.config.values)
    device = values.pop("jax_default_device", None)
    return values | {"jax_default_device": (device.platform, device.id) if hasattr(device, "id") else device}


def _write_jax(jax: ModuleType, key: str, value: object) -> None:
    values = jax.config.values
    if key not in values:  # It belongs to a part of JAX that only the caller has imported.
        return
    if isinstance(values[key], enum.Enum):
        value = type(values[key])(value)
    elif key == "jax_default_device" and type(value) is tuple:
        value = next(each for each in jax.devices(value[0]) if each.id == value[1])
    attempt(_leave_jax_context, key)
    jax.config.update(key, value)


def _leave_jax_context(key: str) -> None:
    """A worker that was forked inside a context manager is still in it, where the global value does not show."""
    config = loaded("jax._src.config")
    if key in config.config_states:
        context = config.config_states[key](config.config.values[key])
        context.prev = config.config_ext.unset
        context.__exit__(None, None, None)


# numba


def _read_numba_threads(parallel: ModuleType) -> dict[str, int]:
    """Only a count that `set_num_threads` has lowered. To ask before numba has started its threads would start them."""
    count = parallel.get_num_threads() if parallel._is_initialized else parallel.NUM_THREADS  # noqa: SLF001
    return {"value": count} if count != parallel.NUM_THREADS else {}


# Rows are written in this order: the time zone and the locale depend on the environment.
ROWS: dict[str, SettingsRow] = {
    "environment": SettingsRow(
        "os", _read_environment, _write_environment, _watch_environment, removable=True
    ),
    "time zone": SettingsRow("time", _read_time_zone, lambda time, *_: time.tzset(), _watch_time_zone),
    "locale": SettingsRow(
        "_locale",
        lambda locale: {"value": locale.setlocale(locale.LC_ALL)},
        lambda locale, _, value: locale.setlocale(locale.LC_ALL, value),
        _unwatched,
        can_be_missed=True,
    ),
    "umask": SettingsRow(
        "os", _read_umask, lambda os, _, value: os.umask(value), _unwatched, can_be_missed=True
    ),
    "command line": SettingsRow(
        "sys",
        lambda sys: {"argv": tuple(sys.argv)},
        lambda sys, _, value: operator.setitem(sys.argv, slice(None), value),
        _watch_arguments,
    ),
    "lazy submodules": SettingsRow(
        "sys", _read_lazy_submodules, lambda _, name, __: lazy_imports.make(name), _watch_lazy_submodules
    ),
    "recursion limit": _accessors("sys", "getrecursionlimit", "setrecursionlimit"),
    "integer digit limit": _accessors("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "temporary directory": _attributes("tempfile", "tempdir"),
    "CSV field limit": _accessors("_csv", "field_size_limit", "field_size_limit"),
    "socket timeout": _accessors("_socket", "getdefaulttimeout", "setdefaulttimeout"),
    "warnings filters": SettingsRow(
        "warnings", _read_filters, _write_filters, _watch_filters, merge=_merge_filters
    ),
    "log levels": SettingsRow(
        "logging", _read_levels, _write_level, _watch_levels, removable=True, can_be_missed=True
    ),
    "decimal context": SettingsRow("decimal", _read_decimal, _write_decimal, _watch_decimal),
    "mpmath precision": SettingsRow(
        "mpmath", lambda mpmath: {"prec": mpmath.mp.prec}, lambda mpmath, *item: setattr(mpmath.mp, *item)
    ),
    "NumPy error mode": SettingsRow(
        "numpy",
        lambda numpy: numpy.geterr() | {"call": numpy.geterrcall()},
        _write_error_mode,
        lambda numpy: _until_replaced(numpy._core.umath._extobj_contextvar.get),  # noqa: SLF001
    ),
    "NumPy print options": SettingsRow(
        "numpy",
        lambda numpy: _all_detached(numpy.get_printoptions()),
        _write_print_option,
        lambda numpy: _until_replaced(numpy._core.arrayprint.format_options.get),  # noqa: SLF001
    ),
    "Pillow plugins": SettingsRow("PIL.Image", _read_plugins, _write_plugin, _watch_plugins, removable=True),
    **{
        f"{module} settings": _attributes(module, *names.split())
        for module, names in {
            "PIL.Image": "MAX_IMAGE_PIXELS WARN_POSSIBLE_FORMATS",
            "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES MAXBLOCK SAFEBLOCK",
            "PIL.ImageFont": "MAX_STRING_LENGTH",
            "PIL.AvifImagePlugin": "DECODE_CODEC_CHOICE DEFAULT_MAX_THREADS",
            "PIL.BmpImagePlugin": "USE_RAW_ALPHA",
            "PIL.GifImagePlugin": "LOADING_STRATEGY",
            "PIL.PngImagePlugin": "MAX_TEXT_CHUNK MAX_TEXT_MEMORY",
            "PIL.TiffImagePlugin": "READ_LIBTIFF WRITE_LIBTIFF STRIP_SIZE",
            "pillow_heif.options": "ALLOW_INCORRECT_HEADERS AUX_IMAGES DECODE_THREADS DEPTH_IMAGES "
            "DISABLE_SECURITY_LIMITS QUALITY SAVE_HDR_TO_12_BIT SAVE_NCLX_PROFILE THUMBNAILS",
        }.items()
    },
    "pandas options": SettingsRow("pandas", _read_pandas, _write_pandas, _watch_pandas),
    "scikit-learn config": SettingsRow(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
    ),
    "Matplotlib rcParams": SettingsRow("matplotlib", _read_matplotlib, _write_matplotlib, _watch_matplotlib),
    "numba threads": SettingsRow(
        "numba.np.ufunc.parallel",
        _read_numba_threads,
        lambda parallel, _, count: parallel.set_num_threads(count),
    ),
    "JAX config": SettingsRow(
        "jax", _read_jax, _write_jax, lambda jax: _while_equal(lambda: jax.config.values)
    ),
    "PyTorch gradient mode": _accessors("torch", "is_grad_enabled", "set_grad_enabled"),
    "PyTorch default dtype": SettingsRow(
        "torch",
        lambda torch: {"value": str(torch.get_default_dtype()).removeprefix("torch.")},
        lambda torch, _, name: torch.set_default_dtype(getattr(torch, name)),
        lambda torch: _until_replaced(torch.get_default_dtype),
    ),
}
