"""The `mpqueue` command: its global options, its table of commands, and how a call ends."""

from __future__ import annotations

import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from .. import _NEEDS_FORK
from .._compiled import FORM
from .invocation import GlobalOptions, command, say

# A command's module loads when the command is called, so that `push` starts quickly.
_COMMANDS_BY_MODULE = {
    "mapping": ("map",),
    "pushing": ("init", "push"),
    "running": ("run", "one"),
    "working": ("work",),
    "listing": ("list", "show", "stats"),
    "top": ("top",),
    "managing": ("retry", "kick", "hold", "make", "rm"),
    "values": ("set", "get", "del", "upd", "lock", "unlock"),
    "bench": ("bench",),
}
_MODULES = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return self.commands.get(cmd_name)
        members = vars(import_module(f"{__name__}.{_MODULES[cmd_name]}")).values()
        return next(each for each in members if isinstance(each, click.Command) and each.name == cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `mpqueue list | head`: end as quietly as a program in C does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except click.NoSuchOption as error:
            if any(error.option_name in each.opts for each in self.params):
                raise click.UsageError(f"{error.option_name} goes before the command", ctx) from None
            if error.option_name in ("--resume", "--resume-failed", "--joblog"):
                hint = "with --store FILE, map records each job, and the same call again runs what is left"
                raise click.UsageError(f"there is no {error.option_name}: {hint}", error.ctx) from None
            raise
        except Exception as error:
            from ..errors import Error  # too slow to import for a call that succeeds

            if isinstance(error, Error | OSError) and not ctx.params["debug"]:
                raise click.ClickException(str(error)) from None
            raise
        return status


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--store",
    metavar="PATH|URL",
    type=click.Path(readable=False),
    help="A SQLite file or a Redis URL. Default: $MPQUEUE_STORE, else mpqueue.db.",
)
@click.option("-v", "--verbose", is_flag=True, help="Log the end of every job.")
@click.option("-q", "--quiet", is_flag=True, help="Print only data and errors.")
@click.option("--debug", is_flag=True, help="Log every event, and show tracebacks.")
@click.version_option(package_name="mpqueue", message=f"mpqueue %(version)s ({FORM})")
@click.pass_context
def cli(ctx: click.Context, store: str | None, verbose: bool, quiet: bool, debug: bool) -> None:
    """Run a command for each of many arguments, on every core:

    \b
      mpqueue map flac --best ::: *.wav

    Or keep jobs in a queue that outlives the command, and run them from there:

    \b
      mpqueue push --each *.wav
      mpqueue run --nowait flac --best
    """
    if quiet and (verbose or debug):
        raise click.UsageError("--quiet cannot go with --verbose or --debug")
    ctx.obj = GlobalOptions(store, verbose, quiet, debug)
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


@cli.add_command
@command("help", "mpqueue help run")
@click.argument("name", metavar="[COMMAND]", required=False)
@click.pass_context
def _help(ctx: click.Context, name: str | None) -> None:
    """List the commands, or explain one."""
    root = ctx.find_root()
    if name is None:
        click.echo(root.get_help())
    elif found := cli.get_command(root, name):
        click.echo(found.get_help(found.context_class(found, root, name, **found.context_settings)))
    else:
        raise click.UsageError(f"No such command {name!r}.")


def main() -> NoReturn:
    if sys.platform == "win32":
        sys.exit(_NEEDS_FORK)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.open(os.devnull, os.O_RDWR), mode, closefd=False))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a job may have been pushed under another locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(cli.main(prog_name="mpqueue", standalone_mode=False))
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "mpqueue"
        say(f"{' '.join(error.format_message().split()).rstrip('.')} (see '{path} --help')")
        sys.exit(error.exit_code)
    except click.ClickException as error:
        say(error.format_message())
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
