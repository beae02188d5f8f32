"""`map`: pushes and runs in one call."""

from __future__ import annotations

import io
import itertools
import os
import select
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, cast

import click
from xxhash import xxh3_128_digest

from .._resume.outputs import Outputs
from .._resume.stamps import possible_paths
from .._resume.table import Table
from ..durable.locations import MEMORY, is_url, open_store
from ..durable.payload import encode_call
from ..durable.settings import QueueSettings
from ..durable.store import MAP_QUEUE, SHELL, NewJob, Store, in_steps
from . import runner_options as option
from .arguments.columns import Columns
from .arguments.lines import read_all_lines, read_lines
from .arguments.placeholders import CommandTemplate
from .invocation import FAILED, command, connect, counted, options, tell
from .jobs.feed import Feed
from .jobs.resuming import Resumption
from .jobs.shell_work import Manner
from .quoting import quote
from .running import find_program, find_temporary_folder, print_commands, run_commands, summarize

_SEPARATOR = ":::"
_NO_ARGUMENT = "there is no argument, so nothing ran"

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
    "--colsep", metavar="SEP", help=r"Split each line into the columns {1}, {2} and so on. \t is a tab."
)
@click.option("--csv", is_flag=True, help="The lines are CSV; the same as --colsep ,")
@click.option("--header", is_flag=True, help="The first line names the columns, as in {src}.")
@click.option("--output", metavar="TEMPLATE", help="Where a job's {out} goes once it has succeeded.")
@click.option("--halt", is_flag=True, help="Start no more jobs after one has failed.")
@click.option("--tag", is_flag=True, help="Put the job's arguments before each line of its output.")
@click.option(
    "--store",
    "location",
    metavar="PATH|URL",
    type=click.Path(readable=False),
    help="Keep the outcomes here, and run only what is missing, failed or out of date.",
)
@click.option("--fresh", is_flag=True, help="Run the jobs that the store has as done, too.")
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
    colsep: str | None,
    csv: bool,
    header: bool,
    output: str | None,
    halt: bool,
    tag: bool,
    location: str | None,
    fresh: bool,
    dry_run: bool,
    **settings: Any,
) -> int:
    """Run a command for each argument, on every core.

    The arguments follow ::: or are the lines of stdin. No shell sees them. Each is put after the command,
    unless that has a placeholder: {} stands for the argument, {.} for it without its extension, {/} for its
    last part, {//} for its folder and {/.} for its last part without the extension.

    Several ::: lists make a job of each combination, whose arguments are {1}, {2} and so on, as are the
    columns of a line. {-1} is the last. {#} is the job's number, and {%} is its worker's.

    Exits 0, or 1 if a job failed.
    """
    program, lists = _parse(words)
    context = click.get_current_context()
    if location is not None:
        context.obj = options()._replace(store=location)
    stored = options().store not in (None, MEMORY)  # not $MPQUEUE_STORE, which every job of `run` inherits
    separator = ("," if csv else None) if colsep is None else colsep.replace(r"\t", "\t")
    batches, width, names = _arguments(lists, null, separator, header)
    if not width:
        tell(_NO_ARGUMENT)
        return 0
    template, place = _templates(program, output, width, names)
    find_temporary_folder()
    maker = context.with_resource(closing(_JobMaker(template, place, stored=stored, sweep=not dry_run)))
    maker.preview(itertools.product(*lists) if lists else ())
    if dry_run:
        return _rehearse(template, map(maker.jobs, batches), stored, fresh)

    find_program(template)
    store = connect(create=True) if stored else context.with_resource(closing(open_store(MEMORY)))
    resumption = _resumption(store, template, fresh) if stored else None
    feed = Feed(store, map(maker.jobs, batches), (lambda: True) if lists else _stdin_is_ready, resumption)
    progress = bool(lists) or not sys.stdin.isatty()  # the status line would erase what is being typed
    manner = Manner(keep_order=keep_order, halt=halt, tag=tag, progress=progress, stored=stored)
    queue = QueueSettings(queues={MAP_QUEUE: 1}, **settings)
    runner, work = run_commands(template, store, queue, workers, manner, feed)
    skipped = _report_skipped(resumption)
    summarize(work, f"'mpqueue --store {_shown(store)} list fail' names them" if stored else None)
    if feed.error is not None:
        raise feed.error
    if runner.signal:
        return 128 + runner.signal
    if not (runner.attempts or skipped):
        tell(_NO_ARGUMENT)
    return FAILED if work.failed else 0


def _parse(words: Sequence[str]) -> tuple[list[str], list[list[str]]]:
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
    return program, lists


def _arguments(
    lists: list[list[str]], null: bool, separator: str | None, header: bool
) -> tuple[Batches, int, Sequence[str]]:
    """The jobs' arguments, how many each job has, and their names."""
    if lists and (null or header or separator is not None):
        raise click.UsageError(
            "-0, --colsep, --csv and --header go with arguments on stdin, and not with :::"
        )
    if lists:
        return in_steps(itertools.product(*lists), 1000), len(lists), ()
    if separator == "":
        raise click.UsageError("--colsep must not be empty")
    if sys.stdin.isatty():
        tell("type an argument on each line, then Ctrl-D")
    stdin = cast(io.BufferedReader, sys.stdin.buffer)
    if not (separator or header):
        return ([(line,) for line in lines] for lines in read_lines(stdin, null)), 1, ()
    quoted = not null and len(separator or "") == 1 and separator not in ('"', "\r", "\n")
    columns = Columns(read_all_lines(stdin, null), separator, header=header, quoted=quoted)
    return columns.batches(), columns.width, columns.names


def _templates(
    program: list[str], output: str | None, width: int, names: Sequence[str]
) -> tuple[CommandTemplate, CommandTemplate | None]:
    """Those of the command and of `--output`."""
    if output is not None and "out" in names:
        raise click.UsageError("with --output, {out} is the output, so no column may be called out")
    template = CommandTemplate(program, width, names, has_output=output is not None)
    place = None if output is None else CommandTemplate([output], width, names)
    if width > 1 and (template.takes_one or (place and place.takes_one)):
        raise click.UsageError(
            "with several ::: lists or columns, a placeholder needs the number of one, like {1} or {2.}"
        )
    if place and not template.takes_output:
        raise click.UsageError("with --output, the command must write to {out}")
    if place and place.numbers_workers:
        raise click.UsageError("--output cannot have {%}, which is not known until the job runs")
    return template, place


def _stdin_is_ready() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0])


class _JobMaker:
    """Makes a job of each row of arguments, in the order of the input."""

    def __init__(
        self, template: CommandTemplate, place: CommandTemplate | None, *, stored: bool, sweep: bool
    ) -> None:
        self._place, self._stored = place, stored
        self._numbered = template.numbers_jobs or bool(place and place.numbers_jobs)
        self._count = 0
        self._repeats, self._outputs = Table(), Outputs(sweep=sweep)

    def preview(self, rows: Iterable[Sequence[str]]) -> None:
        """No output may replace the input of one of these, which are the next."""
        for index, row in enumerate(rows if self._place else (), self._count):
            self._outputs.note_inputs(index, possible_paths(row))

    def jobs(self, rows: Sequence[Sequence[str]]) -> list[NewJob]:
        self.preview(rows)
        return [*map(self._job, rows)]

    def close(self) -> None:
        self._repeats.clear()
        self._outputs.close()

    def _job(self, row: Sequence[str]) -> NewJob:
        index, self._count = self._count, self._count + 1
        extras: dict[str, int | str] = {"number": self._count} if self._numbered else {}
        if self._place:
            try:
                self._outputs.claim(index, possible_paths(row), output := self._place.fill(row, extras)[0])
                extras["output"] = output
            except ValueError as error:
                extras["refusal"] = str(error)
        return NewJob(self._id_of(row), SHELL, MAP_QUEUE, encode_call(row, extras))

    def _id_of(self, row: Sequence[str]) -> str:
        """In a store it is the same in every run, and each repeat of the same arguments has its own."""
        if not self._stored:
            return str(self._count)
        earlier = self._repeats.count(xxh3_128_digest((first := quote(row)).encode()))
        return f"{first} #{earlier + 1}" if earlier else first  # a shell reads the number as a comment


def _resumption(store: Store, template: CommandTemplate, fresh: bool) -> Resumption:
    return click.get_current_context().with_resource(closing(Resumption(store, template, fresh=fresh)))


def _rehearse(template: CommandTemplate, batches: Iterator[list[NewJob]], stored: bool, fresh: bool) -> int:
    """Print the commands that would run."""
    location, resumption, refused = options().location, None, 0
    if stored and (is_url(location) or os.path.exists(os.path.expanduser(location))):
        resumption = _resumption(connect(), template, fresh)
    for jobs in batches:
        refused += print_commands(template, resumption.to_run(jobs, tell) if resumption else jobs)
    _report_skipped(resumption)
    return FAILED if refused else 0


def _report_skipped(resumption: Resumption | None) -> bool:
    """Say what the store made needless, and return whether there was any."""
    skipped = resumption.skipped if resumption else {}
    for state, n in skipped.items():
        tell(f"skipped {counted(n, 'job')} that the store has {'as done' if state == 'done' else 'on hold'}")
    return bool(skipped)


def _shown(store: Store) -> str:
    """The store as the user named it, unless that might show a password."""
    return str(store) if is_url(options().location) else quote([options().location])
