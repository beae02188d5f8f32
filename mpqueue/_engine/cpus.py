"""How many cores this process may really use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator

from .._worker.cgroups import cgroups, read


def usable_cpus(root: str = "") -> int:
    """The affinity mask, capped by the CPU quota of a container; unless the user has told Python a count."""
    if told := _told_to_python():
        return told
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *map(math.ceil, _quotas(root))]))


def _told_to_python() -> int | None:
    """Python reads these from 3.13 on, but `os.process_cpu_count` does not say whether its answer came from them."""
    name, value = "-X cpu_count", sys._xoptions.get("cpu_count")  # noqa: SLF001
    if value is None and not sys.flags.ignore_environment:
        name, value = "PYTHON_CPU_COUNT", os.environ.get("PYTHON_CPU_COUNT")
    if value in (None, "", "default"):
        return None
    with contextlib.suppress(ValueError):
        if (count := int(str(value))) > 0:
            return count
    raise ValueError(f"{name} must be a whole number above 0, or 'default', got {value!r}")


def _quotas(root: str) -> Iterator[float]:
    """The quotas, in cores, of this process's control group and those above it."""
    for group in cgroups(root, "cpu"):
        files = ["cpu.max"] if group.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(read(f"{group.folder}/{file}") for file in files).split()
        if len(words) == 2 and words[0].isdigit():  # no limit is "max" or -1
            yield int(words[0]) / int(words[1])
