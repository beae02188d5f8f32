"""`list`, `show` and `stats`."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, Literal

import click

from ..durable.payload import decode_call
from ..durable.store import SHELL, STATES, Record, State, pages
from .invocation import command, connect, find, write
from .quoting import printable, quote, shortened

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@command(
    "list",
    'mpqueue list fail\nmpqueue list done | while read -r state job; do eval "ls -l -- $job"; done',
    options_first=False,
)
@click.argument("state", metavar="[all|STATE]", default="all", type=click.Choice(["all", *STATES]))
@_as_json
def list_(state: State | Literal["all"], as_json: bool) -> None:
    """Print a line for each job: its state and arguments.

    The lines are quoted for a shell's eval. A task's job is listed by its ID, with its call as a comment.
    STATE is todo, running, done, retry, fail or hold.
    """
    for page in pages(connect(), None if state == "all" else state):
        lines = (json.dumps(_fields(job)) if as_json else _line(job) for job in page)
        write("\n".join(lines) + "\n")


@command("show", "mpqueue show photos/a.jpg")
@_as_json
@click.argument("arguments", metavar="ARG...", nargs=-1, required=True)
def show(as_json: bool, arguments: tuple[str, ...]) -> None:
    """Print a job's attempts, times, exit code and output."""
    job = find(connect(), arguments)
    fields, stored = _fields(job), json.loads(job.result or "null")
    texts = stored if isinstance(stored, dict) and (job.name == SHELL or job.state != "done") else {}
    if job.name != SHELL and job.state == "done":
        fields["result"] = stored
    if as_json:
        write(json.dumps(fields | texts) + "\n")
        return
    fields["id"] = label(job)
    for key, value in fields.items():
        if value is None or (job.name == SHELL and key in ("name", "args", "kwargs")):
            continue
        if key in ("pushed", "started", "ended"):
            value = datetime.fromtimestamp(value).astimezone().isoformat(" ", "milliseconds")
        elif key in ("args", "kwargs", "result"):
            value = json.dumps(value, ensure_ascii=False)
        title = {"id": "job", "exit_code": "exit code", "error": "cause" if job.state == "hold" else "error"}
        write(f"{title.get(key, key) + ':':<11}{printable(str(value))}\n")
    for key in ("stdout", "stderr", "traceback"):
        if texts.get(key):
            write(f"{key}:\n" + printable(texts[key], keep="\n\t").removesuffix("\n") + "\n")


@command("stats", "mpqueue stats --json | jq .fail")
@_as_json
def stats(as_json: bool) -> None:
    """Count the jobs in each state, and those waiting in each queue."""
    survey = connect().survey()
    if as_json:
        click.echo(json.dumps({**survey.by_state(), "queues": survey.waiting_by_queue()}))
        return
    for state, n in survey.by_state().items():
        click.echo(f"{state:<8}{n:>9}")
    for queue, n in survey.waiting_by_queue().items():
        click.echo(f"queue {quote([queue])}: {n} waiting")


def label(job: Record) -> str:
    """The words by which other commands find the job."""
    return job.id if job.name == SHELL else quote([job.id])


def call_of(job: Record) -> str:
    """A task's name and arguments, cut to fit on a line."""
    args, kwargs = decode_call(job.payload)
    arguments = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
    return printable(f"{job.name}({shortened(arguments)})")


def exit_code(job: Record) -> int | None:
    code: int | None = json.loads(job.result)["exit_code"] if job.name == SHELL and job.result else None
    return code


def _line(job: Record) -> str:
    return f"{job.state} {label(job)}" + ("" if job.name == SHELL else f" # {call_of(job)}")


def _fields(job: Record) -> dict[str, Any]:
    args, kwargs = decode_call(job.payload)
    fields: dict[str, Any] = {
        "id": job.id,
        "state": job.state,
        "name": job.name,
        "args": args,
        "kwargs": kwargs,
    }
    if job.name == SHELL:
        fields |= {"data": kwargs.get("data"), "exit_code": exit_code(job)}
    others = ("queue", "attempts", "runner", "pushed", "started", "ended", "error")
    return fields | {key: getattr(job, key) for key in others}
