"""How much memory this process may still take, on its machine and in its container."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .._tuples import NamedTuple


class Cgroup(NamedTuple):
    """A control group that limits memory."""

    folder: Path
    limit: int
    used: int
    """Less the cached files, which the kernel drops before it kills anything."""


def free_memory(root: str = "") -> int:
    import psutil

    return max(
        0, min([psutil.virtual_memory().available, *(each.limit - each.used for each in cgroups(root))])
    )


def cgroups(root: str = "") -> Iterator[Cgroup]:
    """This process's group and those above it, as far as they have a limit."""
    lines = []
    with contextlib.suppress(OSError):
        lines = Path(f"{root}/proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit, usage, prefix = (
                "/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            folder = Path(f"{root}/sys/fs/cgroup{mount}{'/'.join(parts[:depth])}")
            with contextlib.suppress(OSError, ValueError):  # no limit is no file, or the word "max"
                most, used = int((folder / limit).read_text()), int((folder / usage).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield Cgroup(folder, most, used - cached)
