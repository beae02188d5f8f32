"""Runs in a worker: what is done around the job of an item that has an output, or whose result is kept."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

from .stamps import stamps_of_job, texts_in

Errand = tuple[Sequence[str], str | Path | None]
"""The texts of the item that could name files, and its output."""

_DEEPEST = 6


def run_errand(errand: Errand, folder: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Call the job, and return what `open_parcel` takes. Relative paths start at `folder`."""
    paths, output = errand
    if output is None:
        texts = texts_in(value := call(*args))
    else:
        from .outputs import Staging  # Most workers never need it.

        with Staging(os.fspath(output), folder) as staging:
            value = call(*args, type(output)(staging.path))
            value = _without(f"{staging.hidden_name}/", value, _DEEPEST)
            texts = texts_in(value) + staging.commit()
    inputs, outputs = stamps_of_job(paths, texts, folder) if paths or texts else (b"", b"")
    # A bare value travels several times as fast.
    return (value, inputs, outputs) if inputs or outputs or type(value) is tuple else value


def open_parcel(parcel: object) -> tuple[Any, bytes, bytes]:
    """The job's result, and the stamps of its inputs and of its outputs."""
    return parcel if type(parcel) is tuple else (parcel, b"", b"")


def _without(hidden: str, value: Any, depth: int) -> Any:
    """The value with the hidden folder taken out of its paths. If it has none, it is the same object."""
    if type(value) is str or isinstance(value, PurePath):
        text = f"{value}/"
        return type(value)(text.replace(hidden, "")[:-1] or ".") if hidden in text else value
    if not depth:
        return value
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        parts = [_without(hidden, each, depth - 1) for each in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(value, "_make", type(value))(parts)
    if type(value) is dict:
        entries = _without(hidden, before := [*value.items()], depth)
        return value if entries is before else dict(entries)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            if (new := _without(hidden, old := getattr(value, field.name, None), depth - 1)) is not old:
                object.__setattr__(value := copy.copy(value), field.name, new)
    return value
