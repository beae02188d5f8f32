"""Comparisons as a table or bars for the terminal, and as data."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from rich.bar import Bar
from rich.console import Group
from rich.table import Table
from rich.text import Text

from mpqueue._cli.bench.comparison import Comparison
from mpqueue._cli.bench.subjects import SUBJECTS, WORKERS, Mpqueue, StandardExecutor, StandardPool, Threads
from mpqueue._compiled import FORM


def figure(value: float) -> str:
    """Three significant digits: 312k, 7.60M, 1.94."""
    value = float(f"{value:.3g}")
    size, suffix = next((pair for pair in ((1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / size:#.3g}".rstrip(".") + suffix


def machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"Python {platform.python_version()}, {system}, {os.cpu_count()} cores, {WORKERS} workers, mpqueue {FORM}"


def table(comparisons: Iterable[Comparison]) -> Group:
    """A line for each row, within 80 columns. Those that were skipped follow, with the reason."""
    skipped = []
    lines = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("", "", "mpqueue", "peer", "ratio", "best peer"):
        lines.add_column(heading, justify="right" if heading in ("mpqueue", "peer", "ratio") else "left")
    for comparison in comparisons:
        if comparison.skipped:
            skipped.append(Text(f"{comparison.row.title}, skipped: {comparison.skipped}"))
            continue
        row, peer, ratio = comparison.row, comparison.best_peer, comparison.ratio
        figures = {name: figure(value) for name, value in comparison.values.items()}
        figures |= dict.fromkeys(comparison.errors, "failed")
        lines.add_row(
            row.title,
            Text(row.unit, "dim"),
            figures.get(Mpqueue.name),
            peer and figures[peer],
            None if ratio is None else Text(f"{figure(ratio)}x", "bold"),
            peer,
        )
    return Group(lines, *skipped)


def bars(comparison: Comparison) -> Group:
    row, values = comparison.row, comparison.values
    direction = "more" if row.higher_is_better else "less"
    heading = Text.assemble((row.title, "bold"), (f"  {row.unit}, {direction} is better [{row.name}]", "dim"))
    if comparison.skipped:
        return Group(heading, Text(f"  skipped: {comparison.skipped}\n"))
    grid = Table.grid(padding=(0, 1), expand=True)
    grid.add_column(width=2 + max(len(subject.name) for subject in SUBJECTS))
    grid.add_column(width=7, justify="right")
    grid.add_column(ratio=1)
    for name in comparison.samples:
        if name in values:
            colour = "cyan" if name == Mpqueue.name else "bright_black"
            bar = Bar(max(values.values()), 0, values[name], color=colour, width=50)
            grid.add_row(f"  {name}", figure(values[name]), bar)
        else:
            grid.add_row(f"  {name}", "none")
    for name, error in comparison.errors.items():
        grid.add_row(f"  {name}", "failed", Text(error.splitlines()[-1], "red"))
    return Group(heading, grid, Text())


def as_data(comparisons: Iterable[Comparison], quick: bool) -> dict[str, Any]:
    versions = {
        subject.name: platform.python_version()
        if subject in (StandardExecutor, StandardPool, Threads)
        else version(subject.package)
        for subject in SUBJECTS
        if subject.installed()
    }
    of_row = "name", "title", "unit", "higher_is_better"
    measured = "values", "best_peer", "ratio", "memory_ratio", "skipped", "errors"
    rows = [
        {key: getattr(each.row, key) for key in of_row} | {key: getattr(each, key) for key in measured}
        for each in comparisons
    ]
    return {
        "machine": machine(),
        "form": FORM,
        "workers": WORKERS,
        "quick": quick,
        "versions": versions,
        "rows": rows,
    }
