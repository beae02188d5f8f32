"""Calls the installed `mpqueue` command as a user would."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from click.testing import CliRunner

from mpqueue._cli import cli

SCRIPTS = sysconfig.get_path("scripts")
GATED = ("sh", "-c", 'echo $$ >> started; until [ -e "$0" ]; do sleep 0.02; done')
"""A command that notes its PID, and waits for the file that its argument names."""
AMPLE = 5
"""Seconds for a limit that a test has to outwait, and that its first steps must not reach on a busy machine."""


class Shell:
    def __init__(self, folder, spawn, store=None):
        self.folder = folder
        self._spawn = spawn
        ignored = ("MPQUEUE_STORE", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "PYTHONUNBUFFERED")
        self.env = {key: value for key, value in os.environ.items() if key not in ignored}
        self.env |= {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "PYTHONWARNINGS": "error", "TERM": "xterm"}
        if store:
            self.env["MPQUEUE_STORE"] = store

    def __call__(self, *arguments, code=0, stdin=""):
        return self._run(["mpqueue", *arguments], code, stdin)

    def bash(self, script, code=0):
        return self._run(["bash", "-euc", script], code, "")

    def patched(self, patch, *arguments, code=0):
        """Call it after a line of Python that changes one of its constants."""
        program = f"import mpqueue._cli.running; {patch}; mpqueue._cli.main()"
        return self._run([sys.executable, "-c", program, *arguments], code, "")

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return self._spawn("mpqueue", *arguments, env=self.env, **options)

    def push(self, *lines):
        self._in_process("push", "--from", "-", stdin="\n".join(map(str, lines)))

    def listed(self, state="all"):
        return self._in_process("list", state).splitlines()

    def jobs(self):
        return [json.loads(line) for line in self._in_process("list", "--json").splitlines()]

    def _in_process(self, *arguments, stdin=""):
        """Return a command's output. For a test's set-up and checks, this saves starting an interpreter."""
        store = self.env.get("MPQUEUE_STORE", str(self.folder / "mpqueue.db"))
        done = CliRunner().invoke(cli, ["--store", store, *arguments], stdin, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def _run(self, command, code, stdin):
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, input=os.fsencode(stdin), capture_output=True, timeout=60
        )
        done.stdout, done.stderr = os.fsdecode(done.stdout), os.fsdecode(done.stderr)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done


@pytest.fixture
def mpq(tmp_path, spawn):
    """On the default store."""
    return Shell(tmp_path, spawn)


@pytest.fixture
def each_store(tmp_path, spawn, location):
    return Shell(tmp_path, spawn, location)
