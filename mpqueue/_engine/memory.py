"""How much memory this process may still take, on its machine and in its container."""

from __future__ import annotations

from .._worker.cgroups import cgroups


def free_memory(root: str = "") -> int:
    import psutil

    limits = (usage.free for group in cgroups(root) if (usage := group.usage()))
    return max(0, min([psutil.virtual_memory().available, *limits]))
