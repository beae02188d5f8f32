"""Arguments and results as JSON. A value that would not come back equal is refused, not changed."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from numbers import Integral, Real
from typing import Any

LIMIT = 32 << 20
"""The most bytes of JSON in one job's arguments, and in its result."""
DEEPEST = 100
_NUMBERS_PER_CALL = 4096

_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


class Unfit(Exception):
    """Says what is wrong with a value, but never shows it: it may be a secret."""

    def __init__(self, kind: type[Exception], problem: str) -> None:
        self.kind = kind
        self.problem = problem
        self.path: list[int | str] = []
        """The indexes and keys that lead to the value."""

    def error(self, subject: str, skip: int = 0) -> Exception:
        inner = "".join(f"[{step!r}]" for step in self.path[skip : skip + 5])
        return self.kind(f"{subject}{f', at {inner},' if inner else ''} {self.problem}")


def encode_call(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Raises `Unfit`, whose path starts with the argument's position or keyword."""
    positional = ",".join(_encode_items(args, LIMIT, 0))
    return f"[[{positional}],{encode(kwargs, LIMIT - len(positional)) if kwargs else '{}'}]"


def decode_call(payload: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = json.loads(payload)
    return tuple(args), kwargs


def encode(value: object, room: int = LIMIT, depth: int = 0) -> str:
    """Checks and encodes in one pass that stops as soon as `room` bytes are used up."""
    if isinstance(value, str):
        if len(value) > room:
            raise _too_large()
        if not value.isascii() and _SURROGATE_PAIR.search(value):
            raise Unfit(ValueError, "has a pair of surrogates, which JSON would turn into one character")
        text = encode_basestring_ascii(value)
    elif isinstance(value, int):
        if value.bit_length() > 14000:
            raise Unfit(ValueError, "is an integer with more digits than Python reads back")
        text = "true" if value is True else "false" if value is False else int.__repr__(value)
    elif isinstance(value, (tuple, list)):
        numbers = len(value) > 16 and _encode_numbers(value, room)
        text = f"[{numbers or ','.join(_encode_items(value, room, depth))}]"
    elif value is None:
        text = "null"
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise Unfit(ValueError, f"is {float(value)}, which JSON does not have")
        text = float.__repr__(value)
    elif isinstance(value, dict):
        text = _encode_dict(value, room, depth)
    elif isinstance(value, os.PathLike):
        text = encode(os.fsdecode(value), room)
    elif isinstance(value, Integral):  # such as NumPy's
        text = encode(int(value))
    elif isinstance(value, Real) and float(value) == value:
        text = encode(float(value))
    else:
        raise Unfit(
            TypeError,
            f"is of type {type(value).__name__}, which is not JSON: "
            f"expected a string, number, bool, None, path, list, tuple or dict",
        )
    if len(text) > room:
        raise _too_large()
    return text


def _encode_numbers(items: Sequence[object], room: int) -> str | None:
    """Encode plain numbers ten times as fast as one by one. Return `None` if any item is something else."""
    parts = []
    for start in range(0, len(items), _NUMBERS_PER_CALL):
        run = items[start : start + _NUMBERS_PER_CALL]
        if not set(map(type, run)) <= {int, float}:
            return None
        try:
            parts.append(json.dumps(run, separators=(",", ":"), allow_nan=False)[1:-1])
        except ValueError:
            return None
        if (room := room - len(parts[-1])) < 2 * (len(items) - start - len(run)):
            raise _too_large()
    return ",".join(parts)


def _encode_items(items: Sequence[object], room: int, depth: int) -> list[str]:
    if depth > DEEPEST:
        raise Unfit(ValueError, f"contains itself, or is nested more than {DEEPEST} deep")
    if 2 * len(items) > room:
        raise _too_large()
    parts: list[str] = []
    try:
        for item in items:
            parts.append(part := encode(item, room, depth + 1))
            room -= len(part) + 1
    except Unfit as unfit:
        unfit.path.insert(0, len(parts))
        raise
    return parts


def _encode_dict(mapping: dict[object, object], room: int, depth: int) -> str:
    keys = list(mapping)
    for key in keys:
        if not isinstance(key, str):
            raise Unfit(TypeError, f"has a key of type {type(key).__name__}, and JSON's keys are strings")
    names = _encode_items(keys, room, depth)
    try:
        values = _encode_items(list(mapping.values()), room - sum(map(len, names)), depth)
    except Unfit as unfit:
        if unfit.path and isinstance(position := unfit.path[0], int):
            unfit.path[0] = str(keys[position])
        raise
    return "{" + ",".join(f"{name}:{value}" for name, value in zip(names, values, strict=True)) + "}"


def _too_large() -> Unfit:
    return Unfit(
        ValueError, f"is too large: the limit is {LIMIT >> 20} MiB of JSON; pass a file's path instead"
    )
