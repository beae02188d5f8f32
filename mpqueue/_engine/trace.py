"""A listener that writes a timeline in the Trace Event format, with a row for each worker."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from .._policy.brief import brief
from .._policy.redaction import MASK
from ..events import Event


class Trace:
    def __init__(self, path: str | os.PathLike[str], pool: str) -> None:
        self._file = open(os.fspath(path), "w", encoding="utf-8")  # noqa: SIM115
        self._began = time.time()
        self._row_ends: dict[int, int] = {}
        self._file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
        self._write("", ph="M", name="process_name", tid=0, args={"name": pool})
        self._file.flush()  # before the fork

    def __call__(self, event: Event) -> None:
        if event.worker is None:
            return
        if event.worker not in self._row_ends:
            self._row_ends[event.worker] = 0
            self._write(
                ph="M", name="thread_name", tid=event.worker + 1, args={"name": f"worker {event.worker}"}
            )
        if event.duration is not None:
            details = {"id": str(event.job_id), "attempt": event.attempt, "outcome": event.kind}
            if any(arg is not MASK for arg in event.args):
                details["item"] = brief(event.args[0] if len(event.args) == 1 else event.args)
            # Viewers hide a span that overlaps the one before it, which rounding alone can make it do.
            start = max(self._row_ends[event.worker], int((event.time - event.duration - self._began) * 1e6))
            self._row_ends[event.worker] = end = max(start, int((event.time - self._began) * 1e6))
            self._write(
                ph="X",
                name=event.name,
                cat=event.queue,
                tid=event.worker + 1,  # viewers keep row 0 for the system's idle task
                ts=start,
                dur=end - start,
                args=details if event.error is None else details | {"error": type(event.error).__name__},
            )

    def close(self) -> None:
        with self._file:
            self._file.write("\n]}\n")

    def _write(self, separator: str = ",\n", **fields: Any) -> None:
        self._file.write(separator + json.dumps({"pid": 1, **fields}))
