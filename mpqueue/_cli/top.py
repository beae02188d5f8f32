"""`top`: a live view of a store."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..durable.liveness import About, seems_alive
from ..durable.store import SHELL, STATES, Record, Store, Survey, pages
from ..errors import StoreError
from .invocation import command, connect
from .jobs.status_line import clock
from .listing import call_of, label
from .quoting import printable

_REFRESH = 0.5
_STYLES = {"running": "cyan", "done": "green", "retry": "yellow", "fail": "red", "hold": "magenta"}


@command("top", "MPQUEUE_STORE=redis://localhost/0 mpqueue top")
@click.option("--once", is_flag=True, help="Print one view and end, as when stdout is no terminal.")
def top(once: bool) -> None:
    """Watch queues, runners and running jobs, until Ctrl-C."""
    view, console = _Dashboard(connect()), Console(highlight=False)
    if once or not console.file.isatty():
        console.print(view.read(console.width, 10_000))
        return
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                live.update(view.read(*console.size), refresh=True)
            except StoreError as error:
                live.update(Text(printable(str(error)), "red"), refresh=True)
            time.sleep(_REFRESH)


class _Dashboard:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ended: deque[tuple[float, int]] = deque(maxlen=20)

    def read(self, width: int, height: int) -> RenderableType:
        survey = self._store.survey()
        running = [job for page in pages(self._store, "running") for job in page]
        queues, runners = _queues(survey, width), self._runners(running)
        room = max(1, height - queues.row_count - runners.row_count - 8)
        return Group(self._headline(survey), "", queues, "", runners, "", _jobs(running, room, width))

    def _headline(self, survey: Survey) -> Text:
        totals = survey.by_state()
        self._ended.append((time.monotonic(), totals["done"] + totals["fail"]))
        (then, before), (now, ended) = self._ended[0], self._ended[-1]
        line = Text(no_wrap=True, overflow="ellipsis")
        if survey.lock is not None:
            line.append(f"locked: {printable(survey.lock.decode(errors='surrogateescape'))}  ", "bold red")
        if ended > before:
            rate = (ended - before) / (now - then)
            left = totals["todo"] + totals["retry"] + totals["running"]
            line.append(f"{rate:,.1f} jobs/s, {clock(left / rate)} left  ", "bold")
        return line.append(printable(str(self._store)), "dim")

    def _runners(self, running: Sequence[Record]) -> Table:
        held = Counter(job.runner for job in running)
        table = _table("runner", "workers", "jobs", "state")
        for lease in self._store.leases():
            state = Text("alive", "green") if seems_alive(lease) else Text("lost", "red")
            workers = len(About.of(lease).processes) - 1
            table.add_row(_runner(lease.runner), str(workers), str(held[lease.runner]), state)
        return table


def _queues(survey: Survey, width: int) -> Table:
    counts: Counter[tuple[str, str]] = Counter()
    for (state, queue, _), n in survey.counts.items():
        counts[queue, state] += n
    states = [state for state, n in survey.by_state().items() if n or width >= 60] or STATES[:1]
    table = _table("queue", *states)
    for queue in sorted({queue for queue, _ in counts}):
        cells = [
            Text(f"{counts[queue, s]:,}", _STYLES.get(s, "") if counts[queue, s] else "dim") for s in states
        ]
        table.add_row(_name(queue), *cells)
    return table


def _jobs(running: Sequence[Record], room: int, width: int) -> Table:
    wide = width >= 80
    table = _table("running job", "for", *(("attempt", "runner") if wide else ()))
    for job in running[:room]:
        name = label(job) if job.name == SHELL else f"{call_of(job)} {label(job)}"
        more = (str(job.attempts), _runner(job.runner or "")) if wide else ()
        table.add_row(_name(name), clock(time.time() - (job.started or 0)), *more)
    if len(running) > room:
        table.add_row(Text(f"and {len(running) - room:,} more", "dim"))
    return table


def _table(first: str, *others: str) -> Table:
    """The first column takes the room that the others leave."""
    table = Table(box=None, expand=True, pad_edge=False, padding=(0, 0, 0, 2), header_style="bold")
    table.add_column(first, ratio=1, no_wrap=True)
    for title in others:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _name(text: str) -> Text:
    return Text(printable(text))  # as `Text`, brackets in it are not markup


def _runner(runner_id: str) -> Text:
    return _name(runner_id.rpartition(":")[0])
