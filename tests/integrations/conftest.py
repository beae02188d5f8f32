import subprocess
import sys
import textwrap

import pytest

from tests.durable.support import cached_bytecode  # noqa: F401


@pytest.fixture
def run_script(tmp_path):
    """Runs a program that must exit 0. These libraries leave threads, so pytest never imports them."""

    def run(*parts):
        (tmp_path / "program.py").write_text("\n".join(map(textwrap.dedent, parts)))
        done = subprocess.run(
            [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
