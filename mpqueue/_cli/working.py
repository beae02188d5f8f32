"""`work`: runs the Python tasks of a `JobQueue`."""

from __future__ import annotations

import os
import re
import sys
from pkgutil import resolve_name
from typing import Any

import click

from ..durable.queue import JobQueue
from ..durable.settings import read_config
from ..durable.store import LOCK
from . import runner_options as option
from .invocation import WRONG_CALL, Refusal, command, options, refuse_if_locked, tell_no_job
from .log import log_to_stderr

_UNITS = "bkmgt"
_COUNT = click.IntRange(min=1)


def _size(ctx: click.Context, param: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    found = re.fullmatch(rf"(\d{{1,18}}(?:\.\d+)?) ?(?:([{_UNITS}])(?:i?b)?)?", given.lower())
    if not found or not (size := int(float(found[1]) * 1024 ** _UNITS.index(found[2] or "b"))):
        raise click.BadParameter(f"expected a size like 500M or 2G, got {given}")
    return size


@command("work", "mpqueue work -j 4 --max-memory 2G myapp.tasks:jobs", options_first=False)
@option.workers
@option.nowait
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False),
    help="A YAML file whose store and settings replace the queue's own.",
)
@click.option(
    "--initializer", metavar="MODULE:FUNCTION", help="Call this in each worker, before its first job."
)
@click.option(
    "--initarg",
    "initargs",
    multiple=True,
    metavar="TEXT",
    help="An argument of the initializer; may be repeated.",
)
@click.option(
    "--max-memory", metavar="SIZE", callback=_size, help="End a job that takes more, like 500M or 2G."
)
@click.option(
    "--max-tasks-per-child", type=_COUNT, metavar="N", help="Replace a worker after this many jobs."
)
@click.option(
    "--threads-per-worker",
    type=_COUNT,
    metavar="N",
    help="Threads for BLAS, OpenMP and the like in each worker.",
)
@click.option(
    "--start-method", type=click.Choice(["fork", "forkserver", "spawn"]), help="As the mp_context of a Pool."
)
@click.option("--name", metavar="NAME", help="What ps and the log call the workers' pool.")
@click.option("--trace", type=click.Path(dir_okay=False), help="Write a timeline of the jobs to this file.")
@click.argument("target", metavar="MODULE:QUEUE")
def work(
    target: str,
    workers: int | None,
    nowait: bool,
    config: str | None,
    initializer: str | None,
    start_method: str | None,
    **pool_settings: Any,
) -> int:
    """Run the Python tasks of a JobQueue.

    The store is the queue's own, unless --store or --config names another.
    """
    if pool_settings["initargs"] and initializer is None:
        raise click.UsageError("--initarg goes with --initializer")
    if pool_settings["name"] is not None and not pool_settings["name"].strip():
        raise click.UsageError("--name must not be blank")
    sys.path.insert(0, os.getcwd())
    if not isinstance(jobs := _load(target, "MODULE:QUEUE, like tasks:jobs"), JobQueue):
        raise Refusal(f"{target} must be a JobQueue, got a {type(jobs).__name__}", WRONG_CALL)
    if initializer is not None:
        pool_settings["initializer"] = function = _load(initializer, "MODULE:FUNCTION, like tasks:set_up")
        if not callable(function):
            raise Refusal(f"{initializer} must be a function, got a {type(function).__name__}", WRONG_CALL)
    if start_method is not None:
        import multiprocessing  # slow to import, and seldom needed

        pool_settings["mp_context"] = multiprocessing.get_context(start_method)
    client = jobs.consumer.client
    log_to_stderr()
    try:
        settings = read_config(config) if config else {}
        store = settings.pop("store", client.store)
        client.configure(options().store or store, **settings)
        for definition in client.tasks.values():  # the file may have removed a task's queue
            client.check_task_settings(definition.settings)
    except ValueError as error:
        raise Refusal(str(error), WRONG_CALL) from None
    with jobs:
        refuse_if_locked(client.store.value(LOCK))
        runner = jobs.consumer.run(workers, nowait, **pool_settings)
        refuse_if_locked(runner.locked_by)
        if nowait and not (runner.attempts or runner.signal):
            tell_no_job(client.store)
    return 128 + runner.signal if nowait and runner.signal else 0


def _load(name: str, expected: str) -> object:
    if not all(name.partition(":")[::2]):
        raise click.UsageError(f"expected {expected}, got {name}")
    try:
        return resolve_name(name)
    except Exception as error:
        if options().debug:
            raise
        raise Refusal(f"cannot load {name}: {type(error).__name__}: {error}", WRONG_CALL) from None
