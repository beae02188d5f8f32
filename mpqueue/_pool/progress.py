"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from typing import Any

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 10.0


class Progress:
    def __init__(self, description: str, total: int | None) -> None:
        self._description = "".join(filter(str.isprintable, description))
        self._total = total
        self._done = self._failed = 0
        self._began = self._shown_at = time.monotonic()
        self._in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self._bar: Any = None
        if sys.stderr is not None and sys.stderr.isatty() and not self._in_notebook:
            self._bar = _terminal_bar()
            self._task = self._bar.add_task(self._description, total=total, failures="")
            self._bar.start()

    def advance(self, n: int = 1, failed: int = 0) -> None:
        """`failed` says how many of the `n` failed."""
        self._done += n
        self._failed += failed
        pause = _REDRAW_SECONDS if self._bar or self._in_notebook else _LINE_SECONDS
        if time.monotonic() - self._shown_at >= pause:
            self._show(last=False)

    def close(self) -> None:
        self._show(last=True)
        if self._bar:
            self._bar.stop()

    def _show(self, *, last: bool) -> None:
        self._shown_at = time.monotonic()
        failures = f"{self._failed} failed" if self._failed else ""
        if self._bar:
            total = self._done if last and self._total is None else self._total
            self._bar.update(self._task, completed=self._done, total=total, failures=failures, refresh=True)
        elif sys.stderr is not None:
            count = f"{self._done}" if self._total is None else f"{self._done}/{self._total}"
            line = f"{self._description}: {count} in {self._shown_at - self._began:.1f} s"
            start, end = ("\r", "\n" * last) if self._in_notebook else ("", "\n")
            sys.stderr.write(start + ", ".join(filter(None, [line, failures])) + end)
            sys.stderr.flush()


def _terminal_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failures]}", style="red"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(file=sys.stderr),
        auto_refresh=False,  # its thread would make the next pool take a fresh template
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),  # piped output must stay in its pipe
    )
