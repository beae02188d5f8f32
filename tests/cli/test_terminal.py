"""What `run` and `top` draw, read from a real terminal."""

import shlex
import subprocess
import tempfile

import pytest

from tests.durable.servers import require
from tests.jobs import eventually
from tests.programs import EXHAUSTIVE, is_gone

GATED = "sh -c 'printf \"out $0\"; [ $0 != bad ] && until [ $0 = ok -o -e go ]; do sleep 0.02; done'"


@pytest.fixture
def terminal(mpq):
    """Starts a command in a terminal of that width, and returns a function that reads its screen."""
    require("tmux")
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short

        def tmux(*arguments):
            command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket", *map(str, arguments)]
            return subprocess.check_output(command, cwd=mpq.folder, env=mpq.env, encoding="utf-8")

        def start(command, width):
            script = f"PATH={shlex.quote(mpq.env['PATH'])}; {command}; echo exit $?; exec cat"
            tmux("new-session", "-d", "-x", width, "-y", 20, "sh", "-c", script)
            return lambda *options: tmux("capture-pane", "-p", *options).strip()

        start.tmux = tmux
        yield start
        server = tmux("display-message", "-p", "#{pid}")
        tmux("kill-server")
        eventually(lambda: is_gone(server))


@pytest.mark.parametrize(("width", "colour"), [(32, False), (120, True)])
def test_run_shows_progress_below_the_output_and_takes_it_away(mpq, terminal, tmp_path, width, colour):
    mpq.push("ok", "bad", "slow")
    screen = terminal(f"{'' if colour else 'NO_COLOR=1'} mpqueue run --nowait -j1 {GATED}", width)
    eventually(lambda: "2/3  1 failed  0:0" in screen())
    assert screen().splitlines()[:2] == ["out ok", "out bad"]
    assert screen().endswith("left")
    assert ("\x1b[31m" in screen("-e")) == colour
    (tmp_path / "go").touch()
    eventually(lambda: "exit 1" in screen())
    assert "\nout slow\nmpqueue: 2 done, 1 failed" in screen()
    assert "left" not in screen()


def test_map_shows_a_total_only_once_its_input_has_ended(terminal, tmp_path):
    lines = "(echo ok; echo slow; until [ -e end ]; do sleep 0.02; done)"
    screen = terminal(f"{lines} | mpqueue map -j1 {GATED}", 80)
    eventually(lambda: screen().endswith("1/2+"))
    (tmp_path / "end").touch()
    eventually(lambda: screen().endswith("left"))
    (tmp_path / "go").touch()
    eventually(lambda: "2 done, 0 failed" in screen())


@pytest.mark.parametrize("width", [32, 120] if EXHAUSTIVE else [120])
def test_top_follows_the_store(mpq, terminal, tmp_path, width):
    mpq.push("[red]\x1b" + "long" * 50)
    screen = terminal("mpqueue top", width)
    eventually(lambda: "default" in screen())
    runner = mpq.start("run", "--nowait", "sh", "-c", "until [ -e go ]; do sleep 0.02; done")
    eventually(lambda: "$'[red]\\x1blong" in screen() and "alive" in screen())
    assert "[red]" in (piped := mpq("top").stdout) and "\x1b" not in piped
    (tmp_path / "go").touch()
    assert runner.wait(20) == 0
    eventually(lambda: "[red]" not in screen())
