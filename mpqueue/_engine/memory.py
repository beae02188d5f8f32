"""How much memory this process may still take, on its machine and in its container."""

from __future__ import annotations

from .._worker.cgroups import within_limits


def free_memory(root: str = "") -> int:
    import psutil

    return within_limits(psutil.virtual_memory().available, root)
