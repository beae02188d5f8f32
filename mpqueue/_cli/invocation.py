"""What every command shares: the global options, the way to the store, messages and exit codes."""

from __future__ import annotations

import click

from .quoting import printable

FAILED = 1
WRONG_CALL = 2
NO_JOB = 55
LOCKED = 69


def say(message: str) -> None:
    """Write one line for the user. Data goes to stdout instead."""
    click.echo(f"mpqueue: {printable(message)}", err=True)
