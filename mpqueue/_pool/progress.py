"""Progress on standard error: a bar on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from .._engine.records import StepStats
from .._mutex import Mutex
from .._policy.brief import brief

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 10.0
_SLOW_SECONDS, _SLOW_TIMES = 3.0, 10  # an item is slow past both that time and that multiple of the mean


class Progress:
    def __init__(
        self,
        description: str,
        total: int | None,
        workers: int = 1,
        steps: Callable[[], Sequence[tuple[StepStats, float]]] = tuple,
    ) -> None:
        """`steps` gives those of a pipeline, each with the seconds that it would have taken alone."""
        self._steps = steps
        self._description, self._total, self._workers = _printable(description), total, workers
        self._done = self._failed = self._reused = 0
        self._began = self._shown_at = self._advanced_at = time.monotonic()
        self._first_seen: dict[int, float] = {}
        self._slow: tuple[int, str] | None = None
        self._in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        on_terminal = sys.stderr is not None and sys.stderr.isatty() and not self._in_notebook
        self._bar = _Bar(self._description, total) if on_terminal else None
        if self._in_notebook:
            _NotebookLine.open.append(self)

    def advance(self, n: int = 1, failed: int = 0, reused: int = 0) -> None:
        """Of the `n`, so many have `failed`, and so many were `reused` from an earlier run and took no time."""
        self._reused += reused
        if self._bar and reused:
            self._bar.skip(reused)
        self._done += n
        self._failed += failed
        self._advanced_at = time.monotonic()
        self._show_if_due()

    def watch(self, running: Mapping[int, Any]) -> None:
        """Takes the running items by their indexes, now and then, and names one that is far slower than the rest."""
        now, before = time.monotonic(), self._slow
        self._first_seen = seen = {index: self._first_seen.get(index, now) for index in running}
        self._slow = None
        if seen and (ran := self._done - self._reused):
            index = min(seen, key=seen.__getitem__)
            mean = (self._advanced_at - self._began) * self._workers / ran
            if before and before[0] == index:
                self._slow = before
            elif now - seen[index] > max(_SLOW_SECONDS, _SLOW_TIMES * mean):
                self._slow = index, brief(running[index])
                return self._show(last=False)
        self._show_if_due()

    def close(self) -> None:
        self._slow = None
        self._show(last=True)
        if self._bar:
            self._bar.close()

    def __str__(self) -> str:
        count = f"{self._done}" if self._total is None else f"{self._done}/{self._total}"
        head = f"{self._description}: {count} in {self._shown_at - self._began:.1f} s"
        return (" | " if self._in_notebook else "\n  ").join(
            [", ".join([head, *self._remarks()]), *self._step_lines()]
        )

    def _step_lines(self) -> list[str]:
        steps, elapsed, lines = self._steps(), max(self._shown_at - self._began, 1e-9), []
        for step, seconds in steps:
            failed = f", {step.failed} failed" * bool(step.failed)
            slowest = ", the slowest step" * (0 < seconds == max(each for _, each in steps))
            lines.append(
                f"{_printable(step.name)}: {step.done}{failed}, {min(seconds / elapsed, 1):.0%} busy{slowest}"
            )
        return lines

    def _remarks(self) -> list[str]:
        remarks = [f"{self._failed} failed"] if self._failed else []
        if self._slow:
            index, item = self._slow
            remarks.append(
                f"item {index} has run for {self._shown_at - self._first_seen[index]:.0f} s: {item}"
            )
        return remarks

    def _show_if_due(self) -> None:
        pause = _REDRAW_SECONDS if self._bar or self._in_notebook else _LINE_SECONDS
        if time.monotonic() - self._shown_at >= pause:
            self._show(last=False)

    def _show(self, *, last: bool) -> None:
        self._shown_at = time.monotonic()
        if self._bar:
            total = self._done if last and self._total is None else self._total
            self._bar.update(self._done, total, ", ".join(self._remarks()), self._step_lines())
        elif self._in_notebook:
            _NotebookLine.draw(self if last else None)
        elif sys.stderr is not None:
            sys.stderr.write(f"{self}\n")
            sys.stderr.flush()


class _NotebookLine:
    """A notebook can rewrite only its last line, so all open bars share that."""

    open: ClassVar[list[Progress]] = []
    _width = 0

    @classmethod
    def draw(cls, ended: Progress | None) -> None:
        text = str(ended) if ended else " | ".join(map(str, cls.open))
        sys.stderr.write(f"\r{text:{cls._width}}" + "\n" * bool(ended))
        sys.stderr.flush()
        cls._width = 0 if ended else len(text)
        if ended:
            cls.open.remove(ended)


class _Bar:
    """A row of the one display that all open bars share, since two displays would draw over each other."""

    _lock = Mutex()
    _display: ClassVar[Any] = None
    _open = 0

    def __init__(self, description: str, total: int | None) -> None:
        with self._lock:
            _Bar._display = _Bar._display or _new_display()
            _Bar._open += 1
            self._task = self._display.add_task(description, total=total, remarks="", steps=())
            self._display.start()

    def skip(self, count: int) -> None:
        """Unlike `update`, this leaves the speed as it is, from which the time left is estimated."""
        next(task for task in self._display.tasks if task.id == self._task).completed += count

    def update(self, done: int, total: int | None, remarks: str, steps: Sequence[str]) -> None:
        self._display.update(
            self._task, completed=done, total=total, remarks=remarks, steps=steps, refresh=True
        )

    def close(self) -> None:
        with self._lock:
            _Bar._open -= 1
            if not self._open:
                self._display.stop()
                _Bar._display = None


def _new_display() -> Any:
    from rich import console, progress, text

    class Display(progress.Progress):
        def get_renderables(self) -> Iterator[Any]:
            yield from super().get_renderables()
            yield from (text.Text(f"  {line}") for task in self.tasks for line in task.fields["steps"])

    return Display(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[remarks]}", style="red", markup=False),
        console=console.Console(file=sys.stderr),
        auto_refresh=False,  # the pool's own thread draws it
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),  # piped output must stay in its pipe
    )


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
