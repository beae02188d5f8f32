"""Turns one call into a scope and a payload. It runs at each `submit`, so the commonest calls take a short way."""

from __future__ import annotations

import marshal
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from .._channel.layout import ARGS, CALL, INLINE
from .._codec import naming
from .._codec.functions import Recipe
from .._codec.values import ATOMS, MARSHAL_VERSION, NUMBERS
from .caller import NO_NAMES, CallerState
from .scope import Scope

_STATELESS = frozenset({FunctionType, BuiltinFunctionType, type})
_dumps = marshal.dumps


def encode(
    state: CallerState,
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    identity: Any,
    frozen: Scope | None,
) -> tuple[Scope, int, bytes, list[Any] | None]:
    """The scope, mode, payload and pins of a job. Raises `PicklingError`.

    `frozen` is given for calls whose function was frozen before, as a map's is.
    """
    try:
        # A function that has no state of its own is a part of the scope.
        guard = state.guards.get(fn) if type(fn) in _STATELESS else None
        is_simple = not kwargs and identity is None
        if frozen is not None:
            if is_simple and (payload := _flatten(args)):
                return frozen, ARGS, payload, None
            packed = state.pack((None, args, kwargs, identity and tuple(identity)), INLINE)
            return state.widen(frozen, packed.names), CALL, packed.packet, packed.pins
        if guard is None and type(fn) is FunctionType and "<" in fn.__qualname__:
            if is_simple and (simple := _encode_closure(state, fn, args)) is not None:
                return simple
            in_scope = False
        else:
            in_scope = (
                guard is not None or type(fn) is type or (type(fn) in _STATELESS and naming.is_named(fn))
            )
        # This saves two microseconds on the commonest calls.
        if in_scope and is_simple and (payload := _flatten(args)):
            scope = (
                guard.scope if guard is not None and guard.holds(True) else state.scope_of(fn, fn, NO_NAMES)
            )
            return scope, ARGS, payload, None
        packed = state.pack((None if in_scope else fn, args, kwargs, identity and tuple(identity)), INLINE)
        key = fn if in_scope else None
        if packed.names or not in_scope:
            key = key, packed.names
            guard = state.guards.get(key)
        if guard is not None and guard.holds(False):
            return guard.scope, CALL, packed.packet, packed.pins
        return state.scope_of(key, fn if in_scope else None, packed.names), CALL, packed.packet, packed.pins
    except Exception as error:
        raise state.blame(fn, args, kwargs, error) from error


def _flatten(values: tuple[Any, ...]) -> bytes:
    """Empty unless they are atoms that fit in a slot."""
    for value in values:
        if type(value) not in NUMBERS and (type(value) not in ATOMS or len(value) > INLINE):
            return b""
    payload = _dumps(values, MARSHAL_VERSION)
    return payload if len(payload) <= INLINE else b""


def _encode_closure(
    state: CallerState, fn: Any, args: tuple[Any, ...]
) -> tuple[Scope, int, bytes, None] | None:
    """The scope has the function's `Recipe`, and the payload its variables. `None` unless those are atoms."""
    code, defaults = fn.__code__, fn.__defaults__ or ()
    try:
        payload = _flatten((*[cell.cell_contents for cell in fn.__closure__ or ()], *defaults, *args))
    except ValueError:  # an empty cell
        return None
    if not payload or fn.__dict__ or fn.__kwdefaults__:
        return None
    key = id(code), id(fn.__globals__), fn.__qualname__, len(defaults)  # the scope keeps the code alive
    guard = state.guards.get(key)
    if guard is not None and guard.holds(True):
        return guard.scope, ARGS, payload, None
    if (module := naming.home_of(fn)) is None:
        return None
    return (
        state.scope_of(key, Recipe(code, module, fn.__qualname__, len(defaults)), NO_NAMES),
        ARGS,
        payload,
        None,
    )
