"""Comparisons as bars for the terminal, and as data."""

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
from mpqueue._cli.bench.subjects import SUBJECTS, WORKERS, Mpqueue, StandardExecutor, StandardPool


def figure(value: float) -> str:
    """Three significant digits: 312k, 7.60M, 1.94."""
    value = float(f"{value:.3g}")
    size, suffix = next((pair for pair in ((1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / size:#.3g}".rstrip(".") + suffix


def machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"Python {platform.python_version()}, {system}, {os.cpu_count()} cores, {WORKERS} workers"


def verdict(comparison: Comparison) -> Text:
    row, parts = comparison.row, []
    if comparison.ratio is not None:
        parts.append(f"{figure(comparison.ratio)}x against {comparison.best_peer}")
    elif comparison.best_peer is None:
        parts.append("no peer measured")
    goals = [f"{row.target:.2g}x"] if row.target else []
    if row.bound:
        goals.append(f"{'at least' if row.higher_is_better else 'at most'} {row.bound:g}")
    if goals:
        parts.append(f"target {' and '.join(goals)}")
    outcome = {True: (": met", "green"), False: (": missed", "yellow"), None: ("", "")}[comparison.met]
    return Text.assemble("  ", "; ".join(parts), outcome)


def bars(comparison: Comparison) -> Group:
    row, values = comparison.row, comparison.values
    direction = "more" if row.higher_is_better else "less"
    heading = Text.assemble((row.title, "bold"), (f"  {row.unit}, {direction} is better [{row.name}]", "dim"))
    if comparison.skipped:
        return Group(heading, Text(f"  skipped: {comparison.skipped}\n"))
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(width=2 + max(len(subject.name) for subject in SUBJECTS))
    table.add_column(width=7, justify="right")
    table.add_column(ratio=1)
    for name in comparison.samples:
        if name in values:
            colour = "cyan" if name == Mpqueue.name else "bright_black"
            bar = Bar(max(values.values()), 0, values[name], color=colour, width=50)
            table.add_row(f"  {name}", figure(values[name]), bar)
        else:
            table.add_row(f"  {name}", "none")
    for name, error in comparison.errors.items():
        table.add_row(f"  {name}", "failed", Text(error.splitlines()[-1], "red"))
    return Group(heading, table, verdict(comparison), Text())


def as_data(comparisons: Iterable[Comparison], quick: bool) -> dict[str, Any]:
    versions = {
        subject.name: platform.python_version()
        if subject in (StandardExecutor, StandardPool)
        else version(subject.package)
        for subject in SUBJECTS
        if subject.installed()
    }
    rows = [
        {
            "name": comparison.row.name,
            "title": comparison.row.title,
            "unit": comparison.row.unit,
            "higher_is_better": comparison.row.higher_is_better,
            "values": comparison.values,
            "best_peer": comparison.best_peer,
            "ratio": comparison.ratio,
            "target": comparison.row.target,
            "bound": comparison.row.bound,
            "met": comparison.met,
            "skipped": comparison.skipped,
            "errors": comparison.errors,
        }
        for comparison in comparisons
    ]
    return {"machine": machine(), "workers": WORKERS, "quick": quick, "versions": versions, "rows": rows}
