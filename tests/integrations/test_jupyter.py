import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = "import mpqueue, sys, time; pool = mpqueue.Pool(2)"


@pytest.fixture
def notebook(tmp_path):
    def run(*cells):
        # With PYTEST_CURRENT_TEST set, ipykernel leaves its descriptors alone, as it never does for a user.
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        # An empty data folder hides the user's kernels, so that this interpreter is the one that runs.
        environment |= {"JUPYTER_DATA_DIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-m", "notebook"],
            input=json.dumps([START, *map(textwrap.dedent, cells)]),
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert done.returncode == 0, done.stderr
        start, *shown = json.loads(done.stdout)
        assert start == {"stdout": "", "stderr": "", "display": "", "error": None}
        return shown

    (tmp_path / "notebook.py").write_bytes(Path(__file__).with_name("notebook.py").read_bytes())
    return run


def test_jobs_see_what_cells_define_and_redefine(notebook):
    call = "pool.submit(price, 10).result(), list(pool.map(price, [1, 2]))"
    shown = notebook(
        "RATE = 2\ndef tax(n): return n * RATE\ndef price(n): return n + tax(n)",
        call,
        "RATE = 3",
        call,
        "def tax(n): return 0",
        call,
        "class Box:\n    size = 1",
        "class Box:\n    size = 2",
        "box = pool.submit(lambda: Box()).result(); type(box) is Box, pool.submit(lambda: Box.size).result()",
        "pool.submit(price, None).result()",
    )
    displayed = [cell["display"] for cell in shown if cell["display"]]
    assert displayed == ["(30, [3, 6])", "(40, [4, 8])", "(10, [1, 2])", "(True, 2)"], shown
    assert shown[-1]["error"].startswith("TypeError: unsupported operand")


def test_prints_and_progress_appear_under_the_running_cell(notebook):
    first, second, progress, after = notebook(
        "pool.submit(print, 'first').result()",
        "pool.submit(lambda: print('second') or print('trouble', file=sys.stderr)).result()",
        "results = list(pool.map(time.sleep, [0.05] * 17, progress=True))",
        "time.sleep(0.3)",
    )
    assert (first["stdout"], first["stderr"]) == ("first\n", "")
    assert (second["stdout"], second["stderr"]) == ("second\n", "trouble\n")
    assert "17/17" in progress["stdout"] + progress["stderr"] + progress["display"]
    assert "Warning" not in progress["stderr"]
    assert after == {"stdout": "", "stderr": "", "display": "", "error": None}


def test_a_kernel_is_forked_and_a_stream_that_it_held_follows_the_running_cell(notebook):
    first, second = notebook(
        """
        import asyncio, csv
        OUT, _ = sys.stdout, csv.field_size_limit(7)
        def job(): return asyncio.run(asyncio.sleep(0, csv.field_size_limit()))
        forked = mpqueue.Pool(1)
        forked.submit(job).result()
        """,
        "forked.submit(lambda: print('held', file=OUT)).result()",
    )
    assert (first["display"], first["stderr"], second["stdout"]) == ("7", "", "held\n"), (first, second)


def test_an_interrupt_leaves_the_notebook_and_its_pool_usable(notebook):
    _, *stopped, usable = notebook(
        """
        def hang(index):
            if index == 0:
                print("INTERRUPT ME", flush=True)
            time.sleep(600)
        """,
        "list(pool.map(hang, range(100)))",
        "with mpqueue.Pool(2) as other: other.submit(hang, 0).result()",
        "future = pool.submit(hang, 0); future.result()",
        "future.kill(); pool.drain(timeout=10); list(pool.map(abs, [-1, -2]))",
    )
    assert [cell["error"] for cell in stopped] == ["KeyboardInterrupt: "] * 3
    assert usable["display"] == "[1, 2]", usable


def test_jobs_give_what_the_plain_call_gives_from_cell_to_cell(notebook, tmp_path):
    (tmp_path / "world.py").write_bytes((Path(__file__).parents[1] / "state" / "world.py").read_bytes())
    compare = "pool.submit(look).result() == look() and list(pool.map(look, [0])) == [look()]"
    shown = notebook(
        """
        import csv, world, numpy as np
        world.build(5000), csv.field_size_limit(999)
        WEIGHTS, EDITS = np.ones(100_000), world.edits(world)
        def look(_=None): return world.read_all(), WEIGHTS.sum(), csv.field_size_limit(), hash("forked")
        """,
        compare,
        "WEIGHTS *= 2\nfor edits in EDITS.values(): edits[0](1)",
        compare,
        "for edits in EDITS.values(): edits[-1](2)",
        compare,
    )
    assert [(cell["display"], cell["stderr"], cell["error"]) for cell in shown[1::2]] == [
        ("True", "", None)
    ] * 3
