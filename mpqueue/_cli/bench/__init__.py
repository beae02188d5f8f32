"""`mpqueue bench`: mpqueue beside its peers, on this machine.

rows ── what to measure ──▶ comparison ── one clean process for each sample ──▶ trial
                                │                                                 │
                         report, chart                           workloads ─▶ subjects ─▶ jobs, items
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import click

from mpqueue._cli.bench.comparison import compare
from mpqueue._cli.bench.rows import ALL_ROWS, GLIBC, BenchRow
from mpqueue._cli.bench.subjects import SUBJECTS, Mpqueue, Subject
from mpqueue._cli.bench.timing import FULL, QUICK
from mpqueue._cli.invocation import command

T = TypeVar("T")


def _some_of(known: Mapping[str, T]) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], list[T]]:
    """Reads an option whose names are repeated or joined by commas; none means all."""

    def choose(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[T]:
        names = [name for names in given for name in names.split(",")]
        for name in names:
            if name not in known:
                raise click.BadParameter(f"expected some of {', '.join(known)}; got {name!r}")
        return [value for name, value in known.items() if name in names or not names]

    return choose


@command("bench", "mpqueue bench --quick --only submit,map", options_first=False)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--bars", is_flag=True, help="Also draw a bar for every pool in each row.")
@click.option(
    "--quick", is_flag=True, help="Take one short sample of each: rough figures, in about a minute."
)
@click.option(
    "--only",
    "rows",
    multiple=True,
    metavar="ROW,...",
    callback=_some_of({row.name: row for row in ALL_ROWS}),
    help=f"Measure only these rows: {', '.join(row.name for row in ALL_ROWS)}.",
)
@click.option(
    "--subjects",
    multiple=True,
    metavar="NAME,...",
    callback=_some_of({subject.name: subject for subject in SUBJECTS}),
    help=f"Measure only these pools: {', '.join(subject.name for subject in SUBJECTS)}.",
)
@click.option("--rounds", type=click.IntRange(min=1), help=f"Samples of each pool.  [default: {FULL.rounds}]")
@click.option(
    "--chart",
    "chart_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the ratios to this file, as an SVG chart.",
)
def bench(
    as_json: bool,
    bars: bool,
    quick: bool,
    rows: list[BenchRow],
    subjects: list[type[Subject]],
    rounds: int | None,
    chart_path: Path | None,
) -> None:
    """Measure mpqueue beside the other pools that are installed.

    Every pool has two workers, and every result is checked. Exits 1 if mpqueue gives a wrong result or fails.
    """
    from rich.console import Console  # here, since every trial imports this package

    from mpqueue._cli.bench import chart, report

    if chart_path and not os.access(chart_path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {str(chart_path.parent)!r}", param_hint="--chart")
    effort = QUICK if quick else FULL
    effort = effort._replace(rounds=rounds or effort.rounds)
    console = Console(quiet=as_json, highlight=False, markup=False)
    console.print(report.machine())
    if absent := [subject.name for subject in subjects if not subject.installed()]:
        console.print(f"Not installed, and so left out: {', '.join(absent)}")
    console.print()

    comparisons = []
    for row in rows:  # no spinner, which would take time from the two cores being measured
        comparisons.append(compare(row, effort, subjects))
        if bars:
            console.print(report.bars(comparisons[-1]))
        elif console.is_terminal:
            console.print(f"Measured {len(comparisons)} of {len(rows)} rows", end="\r")
    console.print(report.table(comparisons))
    console.print("\nA ratio above 1x means that mpqueue is ahead.")
    if any(comparison.memory_ratio for comparison in comparisons):
        console.print("On photos, its gain comes from workers that keep the memory which jobs free.")
        console.print("With glibc, any pool can have that, as the tuned peer does, by setting these:")
        console.print(" ".join(map("=".join, GLIBC)))
    for comparison in comparisons:
        for name, trace in comparison.errors.items():
            console.print(f"{name} failed in the row {comparison.row.name!r}: {trace.splitlines()[-1]}")

    if as_json:
        click.echo(json.dumps(report.as_data(comparisons, quick), indent=2))
    if chart_path:
        chart_path.write_text(chart.chart(comparisons), encoding="utf-8")
    for comparison in comparisons:
        if error := comparison.errors.get(Mpqueue.name):
            raise click.ClickException(f"mpqueue failed in the row {comparison.row.name!r}:\n{error}")
