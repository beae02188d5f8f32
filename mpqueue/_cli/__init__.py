"""The `mpqueue` command: its global options, its table of commands, and how a call ends."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import NoReturn

import click

from .invocation import say

# A command's module loads when the command is called, so that `push` starts quickly.
_MODULES = {
    "bench": "bench",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name)
        return command


@click.group(cls=_LazyGroup)
def cli() -> None:
    """A durable queue of commands and Python tasks, run on every core."""


def main() -> NoReturn:
    try:
        sys.exit(cli.main(prog_name="mpqueue", standalone_mode=False))
    except click.ClickException as error:
        say(error.format_message())
        sys.exit(error.exit_code)
