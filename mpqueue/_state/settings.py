"""Carries process-wide settings from the caller to the workers. `libraries/settings.py` lists them."""

from __future__ import annotations

import functools
import logging
import sys
from types import ModuleType
from typing import Any

from .._tuples import NamedTuple
from .attributes import MISSING
from .libraries.loading import attempt, loaded, when_loaded
from .libraries.settings import ROWS, Check, SettingsRow, always_holds

Values = dict[str, dict[Any, Any]]
"""The value of each key of each row. It is never edited once it has been handed out."""


class _Reading(NamedTuple):
    module_count: int
    quick: tuple[Check, ...]
    """The checks that can fail."""
    checks: dict[str, Check]
    values: Values


class SettingsReader:
    """Reads the caller's settings. Those that belong to a thread or a context are the calling thread's.

    Its whole state is replaced in one store, so it needs no lock, and Ctrl-C cannot leave it half changed.
    """

    def __init__(self) -> None:
        self._last = _Reading(-1, (), {}, {})

    def now(self, thorough: bool = False) -> Values:
        """The same object for as long as nothing changes. `thorough` also reads the rows that checks can miss."""
        # This runs before every job, so it reads no row while the cheap checks hold.
        last = self._last
        module_count, quick, _, values = last
        if module_count == len(sys.modules) and not thorough:
            try:
                for unchanged in quick:
                    if not unchanged():
                        break
                else:
                    return values
            except Exception:  # A new value, such as an array, may refuse to be compared.
                pass
        self._last = last = _read_again(last, thorough)
        return last.values


def _read_again(last: _Reading, thorough: bool) -> _Reading:
    module_count = len(sys.modules)
    checks: dict[str, Check] = {}
    values: Values = {}
    for name, row in ROWS.items():
        if not (module := loaded(row.module)):
            if type(sys.modules.get(row.module)) is ModuleType:
                module_count = -1  # Its import is under way, and may end without adding to the count.
        elif not (thorough and row.can_be_missed) and name in last.checks and _holds(last.checks[name]):
            checks[name], values[name] = last.checks[name], last.values[name]
        else:
            check, new = _watch(row, module), _read(row, module)
            # If another thread changed the row in between and later undid that, the check would hide it.
            checks[name] = check if _holds(check) else lambda: False
            values[name] = last.values[name] if _same(last.values.get(name), new) else new
    quick = tuple(check for check in checks.values() if check is not always_holds)
    return _Reading(module_count, quick, checks, last.values if _same(last.values, values) else values)


def _watch(row: SettingsRow, module: ModuleType) -> Check:
    if row.watch and (check := attempt(row.watch, module)):
        return check
    before = _read(row, module)
    return lambda: _read(row, module) == before


def _read(row: SettingsRow, module: ModuleType) -> dict[Any, Any]:
    return attempt(row.read, module) or {}


def _holds(check: Check) -> bool:
    try:
        return bool(check())
    except Exception:
        return False


def _same(one: object, other: object) -> bool:
    return one is other or _holds(lambda: one == other)


class SettingsWriter:
    """Writes the caller's changes in a worker, and leaves alone what an initializer or a job has set.

    `inherited` is what the process already has from the caller. Any other row starts from what its library holds
    now, or right after its import, so the writer must be made before the initializer runs.
    """

    def __init__(self, inherited: Values) -> None:
        self._initial = dict(inherited)
        self._applied: Values = {}  # It has only the rows whose libraries are loaded.
        self._wanted = inherited
        for name, row in ROWS.items():
            when_loaded(row.module, functools.partial(self._on_import, name))

    def apply(self, values: Values) -> None:
        """Write the keys that differ from those last applied. A library that is not loaded gets them at its import.

        If a library refuses a value, this raises, and tries that key again the next time.
        """
        self._wanted = values
        for name, row in ROWS.items():
            if module := loaded(row.module):
                self._update(name, module)

    def _on_import(self, name: str, module: ModuleType) -> None:
        try:
            self._update(name, module)
        except Exception:
            # Failing the import would be worse, because many libraries cannot be imported twice.
            logging.getLogger("mpqueue").exception("a worker could not take over the caller's %s", name)

    def _update(self, name: str, module: ModuleType) -> None:
        row = ROWS[name]
        if name not in self._initial:
            self._initial[name] = _read(row, module)
        if name not in self._applied:
            self._applied[name] = dict(self._initial[name])
        # A job from before the caller imported the library gets the library's defaults.
        applied, wanted = self._applied[name], self._wanted.get(name, self._initial[name])
        if _same(applied, wanted):
            return
        for key in [key for key in applied if key not in wanted]:
            if row.removable:
                row.write(module, key, MISSING)
            del applied[key]
        for key, value in wanted.items():
            old = applied.get(key, MISSING)
            if not _same(old, value):
                row.write(module, key, row.merge(row.read(module)[key], old, value) if row.merge else value)
                applied[key] = value
