"""`map`: pushes and runs in one call."""

from __future__ import annotations

import io
import itertools
import os
import select
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, cast

import click

from ..durable.locations import MEMORY, is_url, open_store
from ..durable.payload import encode_call
from ..durable.settings import Settings
from ..durable.store import MAP_QUEUE, SHELL, NewJob, Store
from . import runner_options as option
from .feed import Feed
from .invocation import FAILED, command, connect, counted, options, tell
from .lines import read_lines
from .placeholders import Template
from .quoting import quote
from .resuming import Fingerprint, Repeats, Resumption
from .running import find_program, print_commands, run_commands, summarize

_SEPARATOR = ":::"

Batches = Iterator[Sequence[Sequence[str]]]


@command(
    "map",
    "mpqueue map convert {} -resize 50% {.}.small.jpg ::: *.jpg\n"
    "find . -name '*.wav' -print0 | mpqueue map -0 --store flac.db flac --best",
)
@option.workers
@option.keep_order
@click.option("-0", "--null", is_flag=True, help="NUL ends an argument on stdin, and not a newline.")
@click.option(
    "--store",
    "location",
    metavar="PATH|URL",
    type=click.Path(readable=False),
    help="Keep the outcomes here, and run only what is missing, failed or out of date.",
)
@option.dry_run
@option.timeout
@option.retries
@option.backoff
@option.grace(0)
@option.lease
@option.words("CMD... [::: ARG...]")
def map_(
    words: tuple[str, ...],
    workers: int | None,
    keep_order: bool,
    null: bool,
    location: str | None,
    dry_run: bool,
    **settings: Any,
) -> int:
    """Run a command for each argument, on every core.

    The arguments follow ::: or are the lines of stdin. No shell sees them. Each is put after the command,
    unless that has a placeholder: {} stands for the argument, {.} for it without its extension, {/} for its
    last part, {//} for its folder and {/.} for its last part without the extension.

    Several ::: lists make a job of each combination, whose arguments are {1}, {2} and so on.
    {#} is the job's number, and {%} is its worker's.

    Exits 0, or 1 if a job failed.
    """
    template, lists = _parse(words, null)
    context = click.get_current_context()
    if location is not None:
        context.obj = options()._replace(store=location)
    batches = _combinations(lists) if lists else _lines_of_stdin(null)
    stored = options().store not in (None, MEMORY)  # not $MPQUEUE_STORE, which every job of `run` inherits
    if dry_run:
        return _rehearse(template, batches, stored)

    find_program(template)
    store = connect(create=True) if stored else context.with_resource(closing(open_store(MEMORY)))
    resumption = Resumption(store, Fingerprint(template.words)) if stored else None
    feed = Feed(
        store, _jobs(template, batches, stored), (lambda: True) if lists else _stdin_is_ready, resumption
    )
    runner, work = run_commands(
        template,
        store,
        Settings(queues={MAP_QUEUE: 1}, **settings),
        workers,
        keep_order=keep_order,
        feed=feed,
        stored=stored,
        progress=bool(lists) or not sys.stdin.isatty(),  # the status line would erase what is being typed
    )
    skipped = _report_skipped(resumption)
    summarize(work, f"'mpqueue --store {_shown(store)} list fail' names them" if stored else None)
    if feed.error is not None:
        raise feed.error
    if runner.signal:
        return 128 + runner.signal
    if not (runner.attempts or skipped):
        tell("there is no argument, so nothing ran")
    return FAILED if work.failed else 0


def _parse(words: Sequence[str], null: bool) -> tuple[Template, list[list[str]]]:
    """Split the words into the command and its lists of arguments."""
    groups: list[list[str]] = [[]]
    for word in words:
        if word in ("::::", ":::+", "::::+"):
            raise click.UsageError(f"map has no {word}; give the arguments after ::: or as lines on stdin")
        if word == _SEPARATOR:
            groups.append([])
        else:
            groups[-1].append(word)
    program, *lists = groups
    if not program:
        raise click.UsageError("a command must come before :::; 'sh -c' runs each argument as a command")
    if null and lists:
        raise click.UsageError("-0 goes with arguments on stdin, and not with :::")
    template = Template(program, len(lists) or 1)
    if template.takes_one and len(lists) > 1:
        raise click.UsageError(
            "with several ::: lists, a placeholder needs the number of one, like {1} or {2.}"
        )
    return template, lists


def _combinations(lists: Sequence[Sequence[str]]) -> Batches:
    combinations = itertools.product(*lists)
    while batch := list(itertools.islice(combinations, 1000)):
        yield batch


def _lines_of_stdin(null: bool) -> Batches:
    if sys.stdin.isatty():
        tell("type an argument on each line, then Ctrl-D")
    batches = read_lines(cast(io.BufferedReader, sys.stdin.buffer), null)
    return ([(line,) for line in lines] for lines in batches)


def _stdin_is_ready() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


def _jobs(template: Template, batches: Batches, stored: bool) -> Iterator[list[NewJob]]:
    repeats = click.get_current_context().with_resource(closing(Repeats())) if stored else None
    numbers = itertools.count(1)

    def job(arguments: Sequence[str]) -> NewJob:
        number = next(numbers)
        payload = encode_call(arguments, {"number": number} if template.numbers_jobs else {})
        return NewJob(repeats.id_of(arguments) if repeats else str(number), SHELL, MAP_QUEUE, payload)

    for batch in batches:
        yield list(map(job, batch))


def _rehearse(template: Template, batches: Batches, stored: bool) -> int:
    """Print the commands that would run."""
    location, resumption = options().location, None
    if stored and (is_url(location) or os.path.exists(os.path.expanduser(location))):
        resumption = Resumption(connect(), Fingerprint(template.words))
    for jobs in _jobs(template, batches, resumption is not None):
        print_commands(template, resumption.to_run(jobs, tell) if resumption else jobs)
    _report_skipped(resumption)
    return 0


def _report_skipped(resumption: Resumption | None) -> bool:
    """Say what the store made needless, and return whether there was any."""
    skipped = resumption.skipped if resumption else {}
    for state, n in skipped.items():
        tell(f"skipped {counted(n, 'job')} that the store has {'as done' if state == 'done' else 'on hold'}")
    return bool(skipped)


def _shown(store: Store) -> str:
    """The store as the user named it, unless that might show a password."""
    return str(store) if is_url(options().location) else quote([options().location])
