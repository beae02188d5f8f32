"""The options that `map`, `run`, `one` and `work` have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import click

from .._engine.settings import MOST_WORKERS
from ..durable.settings import BACKOFF, LEASE, check

Decorator = Callable[[Any], Any]


def _setting(flag: str, name: str, **attributes: Any) -> Decorator:
    """An option for a number of seconds, checked like the setting of `JobQueue` with that name."""

    def checked(ctx: click.Context, param: click.Parameter, value: float | None) -> object:
        try:
            return check(name, value)
        except ValueError as error:
            raise click.UsageError(str(error).replace(name, flag, 1)) from None

    return click.option(
        flag, name, type=float, metavar="S", callback=checked, show_default=True, **attributes
    )


def _weights(ctx: click.Context, param: click.Parameter, given: Sequence[str]) -> dict[str, int] | None:
    try:
        pairs = (each.rsplit("=", 1) if "=" in each else (each, "1") for each in given)
        return check("queues", {name: int(weight) for name, weight in pairs}) if given else None
    except ValueError:
        raise click.BadParameter(f"expected NAME or NAME=WEIGHT from 1 up, got {' '.join(given)}") from None


def grace(default: float) -> Decorator:
    return _setting(
        "--grace", "grace", default=default, help="Time that running jobs get after SIGINT or SIGTERM."
    )


def words(metavar: str) -> Decorator:
    return click.argument("words", metavar=metavar, nargs=-1, required=True, type=click.Path(readable=False))


workers = click.option(
    "-j",
    "--jobs",
    "workers",
    type=click.IntRange(1, MOST_WORKERS),
    metavar="N",
    help="Jobs at a time. Default: the cores.",
)
nowait = click.option("--nowait", is_flag=True, help="End when no job is left, and do not wait for more.")
keep_order = click.option("-k", "--keep-order", is_flag=True, help="Print output in the order of the jobs.")
dry_run = click.option("--dry-run", is_flag=True, help="Print the commands, and change nothing.")
timeout = _setting("--timeout", "time_limit", help="End a job and all its processes after S seconds.")
retries = click.option(
    "--retries", type=click.IntRange(min=0), default=0, metavar="N", help="Attempts after a failure."
)
backoff = _setting(
    "--backoff", "backoff", default=BACKOFF, help="Pause before the first retry; it then doubles."
)
queues = click.option(
    "--queue",
    "queues",
    multiple=True,
    callback=_weights,
    metavar="NAME[=WEIGHT]",
    help="Serve only this queue; may be repeated. Default: all, in turn.",
)
lease = _setting("--lease", "lease", default=LEASE, help="Silence after which others may take these jobs.")
