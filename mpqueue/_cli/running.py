"""`run`, `one` and `work`: the commands that are runners."""

from __future__ import annotations

import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pkgutil import resolve_name
from typing import Any

import click

from .._engine.settings import MOST_WORKERS
from .._policy.retry import Retry
from ..durable.locations import is_url
from ..durable.queue import JobQueue
from ..durable.runner import Runner
from ..durable.scratch import ScratchFolder
from ..durable.settings import BACKOFF, GRACE, LEASE, Settings, check, read_config
from ..durable.store import LOCK
from ..events import logger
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
)
from .output import Printer
from .placeholders import has_placeholder
from .process import Command
from .quoting import quote
from .shell_work import ShellWork


def _setting(flag: str, name: str, **attributes: Any) -> Callable[[Any], Any]:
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


_workers = click.option(
    "-j",
    "--jobs",
    "workers",
    type=click.IntRange(1, MOST_WORKERS),
    metavar="N",
    help="Jobs at a time. Default: the cores.",
)
_nowait = click.option("--nowait", is_flag=True, help="End when no job is left, and do not wait for more.")
_timeout = _setting("--timeout", "time_limit", help="End a job and all its processes after S seconds.")
_queues = click.option(
    "--queue",
    "queues",
    multiple=True,
    callback=_weights,
    metavar="NAME[=WEIGHT]",
    help="Serve only this queue; may be repeated. Default: all, in turn.",
)
_grace = _setting(
    "--grace", "grace", default=GRACE, help="Time that running jobs get after SIGINT or SIGTERM."
)
_lease = _setting("--lease", "lease", default=LEASE, help="Silence after which others may take these jobs.")
_words = click.argument("words", metavar="CMD...", nargs=-1, required=True, type=click.Path(readable=False))


@command("run", "mpqueue run -j 8 --nowait convert {} -resize 50% {.}.small.jpg")
@_workers
@_nowait
@_timeout
@click.option(
    "--retries", type=click.IntRange(min=0), default=0, metavar="N", help="Attempts after a failure."
)
@_setting("--backoff", "backoff", default=BACKOFF, help="Pause before the first retry; it then doubles.")
@click.option("-k", "--keep-order", is_flag=True, help="Print output in the order of the jobs.")
@_queues
@_grace
@_lease
@_words
def run(words: tuple[str, ...], workers: int | None, nowait: bool, keep_order: bool, **settings: Any) -> int:
    """Run a command for each job, with no shell.

    The job's arguments follow the command, unless it has a placeholder:
    {} stands for the argument, {.} for it without its extension, {/} for its last part, {//} for its folder
    and {/.} for its last part without the extension.

    With --nowait, exits 0, 1 if a job failed, or 55 if there was none.
    """
    began = time.monotonic()
    runner, work = _run_commands(words, Settings(**settings), workers, nowait, keep_order=keep_order)
    if (work.done or work.failed) and (work.failed or sys.stderr.isatty()):
        hint = "; 'mpqueue list fail' names them" * bool(work.failed)
        tell(f"{work.done:,} done, {work.failed:,} failed in {time.monotonic() - began:.1f} s{hint}")
    if not nowait:
        return 0
    if runner.signal:
        return 128 + runner.signal
    return FAILED if work.failed else 0 if runner.attempts else _no_job()


@command("one", "while mpqueue one --nowait gzip; do :; done")
@_nowait
@_timeout
@_queues
@_grace
@_lease
@_words
def one(words: tuple[str, ...], nowait: bool, **settings: Any) -> int:
    """Run one job, and exit with its code, or 55 if there was none."""
    runner, work = _run_commands(words, Settings(retries=0, **settings), 1, nowait, max_attempts=1)
    return work.last_code if runner.attempts else 128 + runner.signal if runner.signal else _no_job()


@command("work", "mpqueue work -j 4 myapp.tasks:jobs", options_first=False)
@_workers
@_nowait
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False),
    help="A YAML file whose store and settings replace the queue's own.",
)
@click.argument("target", metavar="MODULE:QUEUE")
def work(target: str, workers: int | None, nowait: bool, config: str | None) -> int:
    """Run the Python tasks of a JobQueue.

    The store is the queue's own, unless --store or --config names another.
    """
    jobs = _import_queue(target)
    client = jobs.consumer.client
    _log_to_stderr()
    try:
        settings = read_config(config) if config else {}
        store = settings.pop("store", client.store)
        client.configure(options().store or store, **settings)
        for definition in client.registry.definitions.values():  # the file may have removed a task's queue
            client.check_task_settings(definition.settings)
    except ValueError as error:
        raise Refusal(str(error), WRONG_CALL) from None
    with jobs:
        refuse_if_locked(client.store.value(LOCK))
        runner = jobs.consumer.run(workers, nowait)
    refuse_if_locked(runner.locked_by)
    return 128 + runner.signal if nowait and runner.signal else 0


def _run_commands(
    words: Sequence[str],
    settings: Settings,
    workers: int | None,
    nowait: bool,
    *,
    keep_order: bool = False,
    max_attempts: float = math.inf,
) -> tuple[Runner, ShellWork]:
    program = None if has_placeholder(words[0]) else _find_program(words[0])
    store, given = connect(create=True), options()
    spool = ScratchFolder()  # the folder is removed when this call returns
    status = None
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not given.quiet and max_attempts > 1:
        from .status_line import StatusLine  # rich is slow to import

        status = StatusLine()
    with closing(Printer(store, keep_order=keep_order, quiet=given.quiet, status=status)) as printer:
        _log_to_stderr(printer.erase_status)
        work = ShellWork(
            Command(words, program, given.location if is_url(given.location) else str(store), spool.path),
            Retry(settings.retries, Exception, settings.backoff),
            settings.time_limit,
            printer,
        )
        runner = Runner(store, settings, work, workers, until_empty=nowait, max_attempts=max_attempts)
        runner.run()
    if work.start_error is not None:
        raise Refusal(str(work.start_error), WRONG_CALL)
    if printer.write_error is not None:
        raise printer.write_error
    refuse_if_locked(runner.locked_by)
    return runner, work


def _find_program(name: str) -> str:
    if found := shutil.which(name):
        return found
    if os.path.isfile(name):
        hint = "it is not executable" if "/" in name else f"write ./{name} for the one in this folder"
    elif " " in name:
        hint = "no shell splits it, so give each word as an argument of its own"
    else:
        hint = "command not found"
    raise Refusal(f"cannot run {quote([name])}: {hint}", WRONG_CALL)


def _no_job() -> int:
    if sys.stderr.isatty():
        tell("there is no job to run")
    return NO_JOB


def _import_queue(target: str) -> JobQueue:
    if not all(target.partition(":")[::2]):
        raise click.UsageError(f"expected MODULE:QUEUE, like tasks:jobs, got {target}")
    sys.path.insert(0, os.getcwd())
    try:
        found = resolve_name(target)
    except Exception as error:
        if options().debug:
            raise
        raise Refusal(f"cannot load {target}: {type(error).__name__}: {error}", WRONG_CALL) from None
    if not isinstance(found, JobQueue):
        raise Refusal(f"{target} must be a JobQueue, got a {type(found).__name__}", WRONG_CALL)
    return found


class _StderrHandler(logging.Handler):
    def __init__(self, erase_status: Callable[[], object]) -> None:
        super().__init__()
        self._erase_status = erase_status

    def emit(self, record: logging.LogRecord) -> None:
        self._erase_status()
        say(record.getMessage())


def _log_to_stderr(erase_status: Callable[[], object] = lambda: None) -> None:
    given = options()
    if given.debug or given.verbose or given.quiet:
        logger.setLevel(logging.DEBUG if given.debug else logging.INFO if given.verbose else logging.ERROR)
    if not logger.hasHandlers():  # a module of tasks may have set up logging of its own
        logger.addHandler(_StderrHandler(erase_status))
