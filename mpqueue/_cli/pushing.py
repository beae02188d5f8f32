"""`init` and `push`."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence

import click

from .._policy.weights import DEFAULT_QUEUE
from ..durable.payload import encode_call
from ..durable.store import LOCK, SHELL, NewJob, push_all
from .arguments.lines import read_lines
from .invocation import Refusal, command, connect, counted, tell
from .quoting import printable, quote


@command("init", "MPQUEUE_STORE=photos.db mpqueue init")
def init() -> None:
    """Make the store. push and run do so too."""
    connect(create=True).swap(LOCK, None, None)  # a write that changes nothing, which marks a Redis database


@command(
    "push",
    "mpqueue push --each *.jpg\nmpqueue push --data draft report.tex\n"
    "find photos -name '*.jpg' -print0 | mpqueue push --from - -0",
)
@click.option("--queue", default=DEFAULT_QUEUE, metavar="NAME", help="The queue to join.")
@click.option("--data", metavar="TEXT", help="What the job gets as $Qd.")
@click.option("--each", is_flag=True, help="Push one job for each argument.")
@click.option("--from", "source", type=click.File("rb"), help="Push one job for each line; - is stdin.")
@click.option("-0", "--null", is_flag=True, help="With --from: NUL ends a job's argument, and not a newline.")
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.Path(readable=False))
def push(
    queue: str,
    data: str | None,
    each: bool,
    source: io.BufferedReader | None,
    null: bool,
    arguments: tuple[str, ...],
) -> None:
    """Add a job, or one for each argument or line.

    A job is its arguments, and is in the store once: a duplicate exits 1, and --each and --from skip it.
    Put -- before a first argument that starts with a dash.
    """
    if each and source:
        raise click.UsageError("--each goes with arguments; --from makes a job of each line by itself")
    if not each and bool(arguments) == bool(source):
        raise click.UsageError("push takes either a job's arguments or --from FILE")
    if null and not source:
        raise click.UsageError("-0 goes with --from")
    if not queue.strip() or printable(queue) != queue:
        raise click.UsageError(f"--queue must be a name, got {quote([queue])}")
    extras = {} if data is None else {"data": data}

    def job(words: Sequence[str]) -> NewJob:
        return NewJob(quote(words), SHELL, queue, encode_call(words, extras))

    if source is None and not each:
        if not (store := connect(create=True)).push([new := job(arguments)]):
            state = "".join(f", as {record.state}" for record in store.get([new.id]).values())
            raise Refusal(f"job {new.id} is in the store already{state}")
        return

    if source and source.seekable():  # a fault in a file is found before any of it is pushed
        start = source.tell()
        for _ in read_lines(source, null):
            pass
        source.seek(start)
    batches = read_lines(source, null) if source else iter([list(arguments)])
    first = next(batches)
    store = connect(create=True)
    read = added = 0
    for lines in itertools.chain([first], batches):
        read += len(lines)
        added += push_all(store, (job([line]) for line in lines))
    tell(
        f"pushed {counted(added, 'job')}" + f", skipped {counted(read - added, 'duplicate')}" * (read > added)
    )
