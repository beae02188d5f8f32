"""What every command shares: the global options, opening the store, messages and exit codes."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import click

from ..durable.locations import DEFAULT_STORE, MEMORY, open_store
from ..durable.store import LOCK, SHELL, WAITING, Record, Store
from .quoting import printable, quote

FAILED = 1
WRONG_CALL = 2
NO_JOB = 55
LOCKED = 69
LONGEST_INPUT = 4 << 20


class GlobalOptions(NamedTuple):
    store: str | None
    verbose: bool
    quiet: bool
    debug: bool

    @property
    def location(self) -> str:
        return (os.environ.get("MPQUEUE_STORE") or DEFAULT_STORE) if self.store is None else self.store


class Refusal(click.ClickException):
    """Ends the command with one line and an exit code."""

    def __init__(self, message: str, code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]


def command(
    name: str, example: str, *, options_first: bool = True
) -> Callable[[Callable[..., object]], click.Command]:
    """Declare a command. Options end at the first argument, so that a job gets the rest untouched."""
    epilog = "\b\nExample:\n" + "\n".join(f"  {line}" for line in example.splitlines())
    return click.command(name, epilog=epilog, context_settings={"allow_interspersed_args": not options_first})


def options() -> GlobalOptions:
    found: GlobalOptions = click.get_current_context().obj
    return found


def connect(*, create: bool = False, even_if_locked: bool = False) -> Store:
    if options().location == MEMORY:
        raise click.UsageError(f"a {MEMORY} store would end with this command; name a file or a Redis URL")
    try:
        store = open_store(options().location, create=create)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.get_current_context().call_on_close(store.close)
    if not even_if_locked:
        refuse_if_locked(store.value(LOCK))
    return store


def refuse_if_locked(cause: bytes | None) -> None:
    if cause is not None:
        raise Refusal(f"the store is locked: {os.fsdecode(cause)}", LOCKED)


def find(store: Store, arguments: Sequence[str]) -> Record:
    """A shell job by its arguments, a repeat of `map` by those and its `#2`, or a task's job by its ID."""
    *first, last = arguments
    ids = [quote(arguments)]
    if first and re.fullmatch("#[0-9]+", last):
        ids.append(f"{quote(first)} {last}")
    elif not first and printable(last, keep="\t\n") == last:
        ids.append(last)
    found = store.get(ids)
    for job_id in ids:
        if job_id in found and (job_id == ids[0] or first or found[job_id].name != SHELL):
            return found[job_id]
    raise Refusal(f"there is no job {ids[0]}")


def read_stdin(what: str) -> bytes:
    if sys.stdin.isatty():
        say(f"type {what}, then Ctrl-D")
    text = sys.stdin.buffer.read(LONGEST_INPUT + 1)
    if len(text) > LONGEST_INPUT:
        raise click.UsageError(f"{what} on stdin must have at most {LONGEST_INPUT >> 20} MiB")
    return text


def write(data: str | bytes) -> None:
    """Write all of it to stdout. Under `PYTHONUNBUFFERED`, `print` would drop the rest after a short write."""
    if isinstance(data, str):  # a job may have been pushed under another locale
        data = data.encode(sys.stdout.encoding, "backslashreplace")
    rest = memoryview(data)
    while rest:
        rest = rest[sys.stdout.buffer.write(rest) or 0 :]
    sys.stdout.buffer.flush()


def as_message(text: str) -> str:
    return f"mpqueue: {printable(text)}"


def say(message: str) -> None:
    """Write one line for the user. Data goes to stdout instead."""
    click.echo(as_message(message), err=True)


def tell(message: str) -> None:
    """Like `say`, for what `--quiet` leaves out."""
    if not options().quiet:
        say(message)


def tell_no_job(store: Store, then: str = "") -> None:
    """Say that there is nothing to run, and what the store holds instead."""
    survey = store.survey()
    held = ", ".join(f"{n:,} {state}" for state, n in survey.by_state().items() if n)
    if any(state in WAITING for state, _, _ in survey.counts):
        held += " (the waiting jobs are for another queue or another kind of runner)"
    elif survey.by_state()["fail"]:
        held += " ('mpqueue retry --all' requeues the failed)"
    tell(f"there is no job to run: {store} {f'holds {held}' if held else 'is empty'}{then}")


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"
