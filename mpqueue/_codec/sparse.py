"""SciPy's compressed matrices, which sort their arrays in place when they are first read.

In shared memory, two processes would do that at once and scramble the matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import memory


def is_compressed(cls: type) -> bool:
    return hasattr(cls, "sort_indices") and any(
        base.__module__.startswith("scipy.sparse") for base in cls.__mro__
    )


def will_sort_itself(obj: Any) -> bool:
    return is_compressed(type(obj)) and not obj.has_canonical_format


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    return _sort_if_shared if is_compressed(cls) else None


def _sort_if_shared(matrix: Any) -> Any:
    """For one that the user has laid over shared arrays or mapped files. The first job would do the same to it."""
    parts = matrix.data, matrix.indices, matrix.indptr
    if any(map(memory.is_shared, parts)) and all(part.flags.writeable for part in parts):
        matrix.sum_duplicates()
    return NotImplemented
