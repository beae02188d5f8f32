"""mpqueue inside its users' own test suites."""

import itertools
import json
import subprocess
import sys
import textwrap

import pytest

from tests.programs import EXHAUSTIVE


def with_templates(name, values):
    """Each value with both kinds of template if the run is exhaustive, and else with the two in turn."""
    methods = ["fork", "spawn"]
    pairs = itertools.product(methods, values) if EXHAUSTIVE else zip(itertools.cycle(methods), values)
    return pytest.mark.parametrize(("method", name), list(pairs))


def python(folder, *arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=500)


@with_templates("capture", ["fd", "sys"])
def test_pytest_in_importlib_mode_with_captured_output(tmp_path, method, capture):
    (folder := tmp_path / "checks" / "unit").mkdir(parents=True)
    suite = f"""
        import logging, multiprocessing
        from dataclasses import dataclass
        import pytest
        import mpqueue

        @dataclass
        class Box:
            size: int

        def grow(box):
            assert box.size > 0
            return Box(box.size + 1)

        @pytest.fixture(scope="module")
        def pool():
            with mpqueue.Pool(2, multiprocessing.get_context({method!r})) as pool:
                yield pool

        def test_functions_and_classes_of_the_test_module(pool):
            assert list(pool.map(grow, [Box(1), Box(2)])) == [Box(2), Box(3)]
            with pytest.raises(AssertionError):
                pool.submit(grow, Box(0)).result()

        def test_caplog(pool, caplog):
            pool.submit(logging.getLogger("shop").warning, "sold out").result()
            assert caplog.messages == ["sold out"]

        @pytest.mark.parametrize("fixture", ["capsys", "capfd"])
        def test_capture_fixtures(request, fixture):
            captured = request.getfixturevalue(fixture)
            with mpqueue.Pool(1, multiprocessing.get_context({method!r})) as pool:
                pool.submit(print, "for the fixture")
            assert captured.readouterr().out == "for the fixture\\n"

        def test_that_passes(pool):
            pool.submit(print, "quiet".upper()).result()

        def test_that_fails(pool):
            pool.submit(print, "evidence".upper()).result()
            pytest.fail("on purpose")
    """
    (folder / "test_shop.py").write_text(textwrap.dedent(suite))
    done = python(tmp_path, "pytest", "--import-mode=importlib", f"--capture={capture}", "-Werror", "-q")
    assert "1 failed, 5 passed" in done.stdout, done.stdout + done.stderr
    assert "QUIET" not in done.stdout + done.stderr
    assert done.stdout.count("EVIDENCE") == 1
    assert "EVIDENCE" in done.stdout.partition("Captured stdout call")[2]


@with_templates("setting", ["concurrency = multiprocessing", "patch = subprocess", "parallel = true"])
def test_coverage_measures_code_that_runs_in_workers(tmp_path, method, setting):
    (tmp_path / ".coveragerc").write_text(f"[run]\nsource = .\n{setting}\n")
    module = """\
        def sign(number):
            if number > 0:
                return 1
            if number < 0:
                return -1
            return 0
    """
    script = f"""\
        import multiprocessing, mpqueue, signs

        def in_the_script(number):
            return signs.sign(number)

        with mpqueue.Pool(2, multiprocessing.get_context({method!r}), max_tasks_per_child=1) as pool:
            assert pool.submit(signs.sign, 5).result() == 1
            assert pool.submit(in_the_script, -5).result() == -1
    """
    (tmp_path / "signs.py").write_text(textwrap.dedent(module))
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    for step in (["run", "script.py"], ["combine"], ["json"]):
        done = python(tmp_path, "coverage", *step)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Warning" not in done.stderr
    files = json.loads((tmp_path / "coverage.json").read_text())["files"]
    assert {name: file["missing_lines"] for name, file in files.items()} == {"signs.py": [6], "script.py": []}
