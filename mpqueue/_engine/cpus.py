"""How many cores this process may really use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator


def usable_cpus(root: str = "") -> int:
    """The affinity mask, capped by the CPU quota of a container."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *map(math.ceil, _quotas(root))]))


def _quotas(root: str) -> Iterator[float]:
    """The quotas, in cores, of this process's control group and those above it."""
    for line in (_read(f"{root}/proc/self/cgroup") or "").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            folder = f"{root}/sys/fs/cgroup{mount}{'/'.join(parts[:depth])}"
            words = " ".join(_read(f"{folder}/{file}") or "" for file in files).split()
            if len(words) == 2 and words[0].isdigit():  # no limit is "max" or -1
                yield int(words[0]) / int(words[1])


def _read(path: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return None
