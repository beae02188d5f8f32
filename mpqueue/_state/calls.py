"""Turns one call into a scope and a payload. It runs at each `submit`, so the commonest calls take a short way."""

from __future__ import annotations

import marshal
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from .._channel.layout import ARGS, CALL, INLINE
from .._codec.values import ATOMS, MARSHAL_VERSION, NUMBERS
from .caller import STATELESS, CallerState
from .scope import Scope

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
        values, scope, recipe = args, frozen, None
        if frozen is None:
            guard = state.guards.get(fn) if type(fn) in STATELESS else None
            if guard is not None and guard.holds():
                scope = guard.scope
            elif type(fn) is FunctionType and "<" in fn.__qualname__:
                recipe, values = state.recipe_of(fn, args)
            else:
                scope = state.scope_of(fn)
        # Saves two microseconds on the commonest calls.
        if (simple := recipe if scope is None else scope) is not None and not kwargs and identity is None:
            for value in values:
                if type(value) not in NUMBERS and (type(value) not in ATOMS or len(value) > INLINE):
                    break
            else:
                if len(payload := _dumps(values, MARSHAL_VERSION)) <= INLINE:
                    return simple, ARGS, payload, None
        packed = state.pack((None if scope else fn, args, kwargs, identity and tuple(identity)), INLINE)
        if frozen:
            scope = state.widen(frozen, packed.names)
        elif scope is None or not packed.names <= scope.names:
            scope = state.scope_with(fn if scope else None, scope, packed.names)
        return scope, CALL, packed.packet, packed.pins
    except Exception as error:
        raise state.blame(fn, args, kwargs, error) from error
