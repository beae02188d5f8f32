"""`NamedTuple` for mpqueue's own records, without the cost that `typing`'s has at import.

That one compiles the annotation of each field, which for all of a pool's records takes about 5 ms.
"""

import collections
from typing import TYPE_CHECKING

__all__ = ["NamedTuple"]

if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class _Maker(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            defaults = [body[field] for field in fields if field in body]
            made = collections.namedtuple(name, fields, defaults=defaults)
            for key in body.keys() - fields.keys():
                setattr(made, key, body[key])
            return made

    class NamedTuple(metaclass=_Maker):
        """For modules with `from __future__ import annotations`, which keeps the fields in the class's body."""
