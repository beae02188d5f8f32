"""`run` and `one`, and the runner of shell jobs that they share with `map`."""

from __future__ import annotations

import gc
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import click

from .._state.forking.files import descriptors
from ..durable.liveness import seems_alive
from ..durable.locations import is_url
from ..durable.payload import decode_call
from ..durable.running.runner import QueueRunner
from ..durable.scratch import ScratchFolder
from ..durable.settings import GRACE, QueueSettings
from ..durable.store import SHELL, WAITING, NewJob, Record, Store, is_served, pages
from . import runner_options as option
from .arguments.placeholders import CommandTemplate, Unfillable
from .invocation import (
    FAILED,
    NO_JOB,
    WRONG_CALL,
    Refusal,
    command,
    connect,
    options,
    refuse_if_locked,
    say,
    tell,
    tell_no_job,
    write,
)
from .jobs.feed import Feed
from .jobs.output import Printer
from .jobs.process import Command
from .jobs.shell_work import Manner, ShellWork, name_of
from .log import log_to_stderr
from .quoting import quote


@command("run", "mpqueue run -j 8 --nowait convert {} -resize 50% {.}.small.jpg")
@option.workers
@option.nowait
@option.keep_order
@option.dry_run
@option.timeout
@option.retries
@option.backoff
@option.queues
@option.grace(GRACE)
@option.lease
@option.words("CMD...")
def run(
    words: tuple[str, ...], workers: int | None, nowait: bool, keep_order: bool, dry_run: bool, **given: Any
) -> int:
    """Run a command for each job in the store, with no shell.

    The job's arguments follow the command, unless it has a placeholder:
    {} stands for the argument, {.} for it without its extension, {/} for its last part, {//} for its folder
    and {/.} for its last part without the extension. A job of several arguments then fails.
    {%} is the worker's number.

    With --nowait, exits 0, 1 if a job failed, or 55 if there was none.
    """
    template, settings = CommandTemplate(words), QueueSettings(**given)
    if dry_run:
        return _rehearse(template, connect(), settings)
    find_program(template)
    store = connect(create=True)
    if not nowait and not any(store.survey().runnable([SHELL], settings.queues)):
        tell_no_job(store, "; waiting for one")
    runner, work = run_commands(template, store, settings, workers, Manner(nowait, keep_order))
    summarize(work, "'mpqueue list fail' names them")
    if not nowait:
        return 0
    if runner.signal:
        return 128 + runner.signal
    return FAILED if work.failed else 0 if runner.attempts else _no_job(store)


@command("one", "while mpqueue one --nowait gzip; do :; done")
@option.nowait
@option.timeout
@option.queues
@option.grace(GRACE)
@option.lease
@option.words("CMD...")
def one(words: tuple[str, ...], nowait: bool, **given: Any) -> int:
    """Run one job, and exit with its code, or 55 if there was none."""
    find_program(template := CommandTemplate(words))
    store, settings = connect(create=True), QueueSettings(retries=0, **given)
    runner, work = run_commands(template, store, settings, 1, Manner(nowait, max_attempts=1, progress=False))
    return work.last_code if runner.attempts else 128 + runner.signal if runner.signal else _no_job(store)


def run_commands(
    template: CommandTemplate,
    store: Store,
    settings: QueueSettings,
    workers: int | None,
    manner: Manner,
    feed: Feed | None = None,
) -> tuple[QueueRunner, ShellWork]:
    gc.freeze()  # the interpreter then ends without walking its modules, which saves a tenth of a short run
    given, status = options(), None
    find_temporary_folder()
    spool = ScratchFolder()  # the folder is removed when this call returns
    if manner.progress and sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not given.quiet:
        from .jobs.status_line import StatusLine  # rich is slow to import

        status = StatusLine()
    printer = Printer(quiet=given.quiet, status=status)
    log_to_stderr(printer.erase_status)
    location = given.location if is_url(given.location) else str(store)
    job = Command(template, find_program(template), location if manner.stored else None, spool.path)
    work = ShellWork(job, store, settings, manner, printer, feed)
    pipes = _inherited_pipes()
    runner = QueueRunner(
        store,
        settings,
        work,
        workers,
        until_empty=manner.nowait,
        max_attempts=manner.max_attempts,
        initargs=pipes,
    )
    printer.overdue = lambda: runner.overdue
    try:
        runner.run()
    finally:
        printer.erase_status()
    if work.start_error is not None:
        raise Refusal(str(work.start_error), WRONG_CALL)
    if isinstance(printer.error, InterruptedError) and runner.signal:
        raise click.exceptions.Exit(128 + runner.signal)  # stderr may lead to the same stalled reader
    if printer.error is not None:
        raise printer.error
    refuse_if_locked(runner.locked_by)
    return runner, work


def find_temporary_folder() -> None:
    """A container with a read-only root has none, but it has shared memory."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = "/dev/shm"


def _inherited_pipes() -> list[Connection]:
    """Those that the shell opened for this command, as for `<(...)`. Workers keep only pipes in `initargs`."""
    return [
        Connection(fd)
        for fd, status, _ in descriptors()
        if os.get_inheritable(fd) and (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode))
    ]


def find_program(template: CommandTemplate) -> str | None:
    """The path of the command's program, or `None` if each job names its own."""
    if (name := template.program) is None:
        return None
    if found := shutil.which(name):
        return found
    if os.path.isfile(name):
        hint = "it is not executable" if "/" in name else f"write ./{name} for the one in this folder"
    elif " " in name:
        hint = "no shell splits it, so give each word as an argument of its own"
    else:
        hint = "command not found"
    raise Refusal(f"cannot run {quote([name])}: {hint}", WRONG_CALL)


def summarize(work: ShellWork, where_to_look: str | None) -> None:
    """Count the jobs, if one has failed or someone is watching."""
    if work.failed or (work.done and sys.stderr.isatty()):
        hint = f"; {where_to_look}" if work.failed and where_to_look else ""
        tell(f"{work.done:,} done, {work.failed:,} failed in {time.monotonic() - work.began:.1f} s{hint}")


def print_commands(template: CommandTemplate, jobs: Iterable[NewJob | Record]) -> int:
    """Print each job's command as a shell would read it. Return how many jobs the command refuses."""
    lines, refused = [], 0
    for job in jobs:
        try:
            lines.append(quote(template.expand(*decode_call(job.payload))) + "\n")
        except Unfillable as error:
            say(f"would fail: {name_of(job)}: {error}")
            refused += 1
    write("".join(lines))
    return refused


def _rehearse(template: CommandTemplate, store: Store, settings: QueueSettings) -> int:
    """Print the commands that would run. Those include the jobs that a dead runner holds."""
    dead = {lease.runner for lease in store.leases() if not seems_alive(lease)}
    found = refused = 0
    for page in (page for state in ("running", *WAITING) for page in pages(store, state)):
        served = (job for job in page if job.name == SHELL and is_served(job.queue, settings.queues))
        jobs = [job for job in served if job.runner in (None, *dead)]
        found += len(jobs)
        refused += print_commands(template, jobs)
    return FAILED if refused else 0 if found else _no_job(store)


def _no_job(store: Store) -> int:
    tell_no_job(store)
    return NO_JOB
