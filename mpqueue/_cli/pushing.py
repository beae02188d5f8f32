"""`init` and `push`."""

from __future__ import annotations

import codecs
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence

import click

from .._policy.weights import DEFAULT_QUEUE
from ..durable.payload import encode_call
from ..durable.store import LOCK, SHELL, NewJob, push_all
from .invocation import Refusal, command, connect, counted, tell
from .quoting import printable, quote

LONGEST_ARGUMENT = 128 * 1024 - 1
"""The most bytes that Linux passes to a program in one argument."""


@command("init", "MPQUEUE_STORE=photos.db mpqueue init")
def init() -> None:
    """Make the store. push and run do so too."""
    connect(create=True).swap(LOCK, None, None)  # a write that changes nothing, which marks a Redis database


@command(
    "push",
    "mpqueue push --data draft report.tex\nfind photos -name '*.jpg' -print0 | mpqueue push --from - -0",
)
@click.option("--queue", default=DEFAULT_QUEUE, metavar="NAME", help="The queue to join.")
@click.option("--data", metavar="TEXT", help="What the job gets as $Qd.")
@click.option("--from", "source", type=click.File("rb"), help="Push one job for each line; - is stdin.")
@click.option("-0", "--null", is_flag=True, help="With --from: NUL ends a job's argument, and not a newline.")
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.Path(readable=False))
def push(
    queue: str, data: str | None, source: io.BufferedReader | None, null: bool, arguments: tuple[str, ...]
) -> None:
    """Add a job, or one for each line of a file.

    A job is its arguments, and is in the store once: a duplicate exits 1, and --from skips it.
    Put -- before a first argument that starts with a dash.
    """
    if bool(arguments) == bool(source):
        raise click.UsageError("push takes either a job's arguments or --from FILE")
    if null and not source:
        raise click.UsageError("-0 goes with --from")
    if not queue.strip() or printable(queue) != queue:
        raise click.UsageError(f"--queue must be a name, got {quote([queue])}")
    extras = {} if data is None else {"data": data}

    def job(words: Sequence[str]) -> NewJob:
        return NewJob(quote(words), SHELL, queue, encode_call(words, extras))

    if source is None:
        if not (store := connect(create=True)).push([new := job(arguments)]):
            state = "".join(f", as {record.state}" for record in store.get([new.id]).values())
            raise Refusal(f"job {new.id} is in the store already{state}")
        return

    if source.seekable():  # a fault in a file is found before any of it is pushed
        start = source.tell()
        for _ in _read(source, null):
            pass
        source.seek(start)
    batches = _read(source, null)
    first = next(batches)
    store = connect(create=True)
    read = added = 0
    for lines in itertools.chain([first], batches):
        read += len(lines)
        added += push_all(store, (job([line]) for line in lines))
    tell(
        f"pushed {counted(added, 'job')}" + f", skipped {counted(read - added, 'duplicate')}" * (read > added)
    )


def _read(source: io.BufferedReader, null: bool) -> Iterator[list[str]]:
    """The lines that have come so far, so that jobs from a slow pipe start before it ends."""
    rest, seen, more = b"", 0, True
    while more:
        more = bool(chunk := source.read1(1 << 16))
        lines = (rest + chunk).split(b"\0") if null else re.split(b"\r\n?|\n", rest + chunk)
        for number, line in enumerate(lines, seen + 1):
            if b"\0" in line:
                raise click.UsageError(f"line {number} has a NUL byte: add -0, or save the list as UTF-8")
            if len(line) > LONGEST_ARGUMENT:
                raise click.UsageError(f"line {number} is longer than the limit of 128 KiB for an argument")
        rest = lines.pop() if more else b""
        seen += len(lines)
        if not null:
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
        yield [os.fsdecode(line) for line in lines if (line if null else line.strip())]
