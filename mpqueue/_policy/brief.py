"""How a message shows a value of the user's."""

from __future__ import annotations

import reprlib

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 300


def brief(value: object) -> str:
    """Its `repr`, shortened, and on one line that is safe for a terminal."""
    try:
        text = _repr.repr(value)
    except Exception:  # such as an integer of too many digits
        text = f"<{type(value).__name__}>"
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
