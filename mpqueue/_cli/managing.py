"""`retry`, `kick`, `hold`, `make` and `rm`: the commands that move jobs between states."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Literal

import click

from ..durable.liveness import requeue
from ..durable.store import STATES, WAITING, Record, State, Store, pages
from .invocation import Refusal, command, connect, counted, find, read_stdin, tell
from .listing import exit_code, label

_job = click.argument("arguments", metavar="ARG...", nargs=-1, required=True)
_optional_job = click.argument("arguments", metavar="[ARG]...", nargs=-1)


@command("retry", "mpqueue retry --all")
@click.option("--all", "everything", is_flag=True, help="Requeue every failed job.")
@_optional_job
def retry(everything: bool, arguments: tuple[str, ...]) -> None:
    """Requeue a job, even a done one; with none, one failed job."""
    if everything and arguments:
        raise click.UsageError("retry takes either --all or a job's arguments")
    store = connect()
    if everything:
        n = sum(store.move([job.id for job in page], ["fail"], "todo") for page in pages(store, "fail"))
        tell(f"requeued {counted(n, 'job')}")
    elif arguments:
        if not requeue(store, (job := find(store, arguments)).id):
            raise Refusal(f"job {label(job)} is running")
    else:
        for job in (job for page in pages(store, "fail") for job in page):
            if store.move([job.id], ["fail"], "todo"):  # unless another call was first
                tell(f"requeued {label(job)}")
                return
        raise Refusal("no job has failed")


@command("kick", "mpqueue kick photos/a.jpg")
@_job
def kick(arguments: tuple[str, ...]) -> None:
    """Remove a job that is waiting."""
    _move(connect(), arguments, WAITING, None)


@command("hold", "echo 'ask the owner first' | mpqueue hold photos/a.jpg")
@_job
def hold(arguments: tuple[str, ...]) -> None:
    """Park a waiting job, with the cause from stdin.

    For a job that is on hold, this replaces the cause.
    """
    find(store := connect(), arguments)  # before anyone types a cause
    cause = read_stdin("the cause").decode("utf-8-sig", "backslashreplace").rstrip("\r\n")
    _move(store, arguments, (*WAITING, "hold"), "hold", cause)


@command("make", "mpqueue make photos/a.jpg")
@_job
def make(arguments: tuple[str, ...]) -> None:
    """Release a job that is on hold."""
    _move(connect(), arguments, ["hold"], "todo")


@command("rm", "mpqueue rm done '*'\nmpqueue rm fail 3 photos/a.jpg")
@click.argument("state", metavar="STATE", type=click.Choice(STATES))
@click.argument("match")
@_optional_job
def rm(state: State, match: str, arguments: tuple[str, ...]) -> None:
    """Remove the jobs in a state whose note fits a glob.

    A job's note is its exit code, its error, or the cause of its hold. With ARG, only that job is removed.
    """
    store = connect()
    removed = sum(
        store.move([job.id for job in page if _fits(job, match)], [state], None)
        for page in ([[find(store, arguments)]] if arguments else pages(store, state))
    )
    if not removed:
        raise Refusal(f"no such job is in state {state} with a note that fits {match!r}")
    tell(f"removed {counted(removed, 'job')}")


def _fits(job: Record, pattern: str) -> bool:
    code = None if job.state == "hold" else exit_code(job)
    notes = [str(note) for note in (code, job.error) if note is not None]
    return any(fnmatchcase(note, pattern) for note in notes or [""])


def _move(
    store: Store,
    arguments: Sequence[str],
    sources: Collection[State],
    target: Literal["todo", "hold"] | None,
    cause: str | None = None,
) -> None:
    if not store.move([find(store, arguments).id], sources, target, cause):
        job = find(store, arguments)
        raise Refusal(f"job {label(job)} is in state {job.state}; expected {' or '.join(sources)}")
