"""Lazy imports, sentinels and frozen dicts. The programs are strings, since older Pythons cannot parse them."""

import sys
import textwrap

import pytest

from tests.programs import on_both_platforms

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

HELPER = "RATE = {rate}\ndef scale(n): return n * RATE\n"
IMPORTS = [
    ("lazy import helper", "helper.scale(n)", "helper"),
    ("lazy import helper as other", "other.scale(n)", "helper"),
    ("lazy from helper import scale", "scale(n)", "helper"),
    ("lazy import pkg.deep.helper", "pkg.deep.helper.scale(n)", "pkg.deep.helper"),
    ("lazy import pkg.deep.helper, pkg.unused", "pkg.deep.helper.scale(n)", "pkg.deep.helper"),
    ("lazy import pkg.deep.helper; pkg.__name__", "pkg.deep.helper.scale(n)", "pkg.deep.helper"),
    ("lazy import pkg.deep.helper as other", "other.scale(n)", "pkg.deep.helper"),
    ("lazy from pkg.deep import helper", "helper.scale(n)", "pkg.deep.helper"),
    ("import pkg.front", "pkg.front.scale(n)", "pkg.deep.helper"),
    ("lazy from pkg.front import scale", "scale(n)", "pkg.deep.helper"),
]


@pytest.fixture
def write_helpers(programs):
    (programs.folder / "pkg" / "deep").mkdir(parents=True)

    def write(rate):
        files = {
            **dict.fromkeys(("helper.py", "pkg/deep/helper.py"), HELPER.format(rate=rate)),
            **dict.fromkeys(("pkg/__init__.py", "pkg/deep/__init__.py", "pkg/unused.py"), ""),
            "pkg/front.py": "lazy from .deep.helper import scale",
        }
        for name, text in files.items():
            (programs.folder / name).write_text(text)

    write(2)
    return write


@on_both_platforms
@pytest.mark.parametrize(("statement", "call", "module"), IMPORTS)
def test_jobs_follow_what_is_behind_a_lazy_import(programs, write_helpers, statement, call, module):
    programs.run(f"""
        {statement}
        lazy import not_installed
        def job(n): return {call} if n else not_installed.anything
        with Pool(1) as pool, Pool(1, follow=False) as fixed:
            assert pool.submit(job, 1).result() == fixed.submit(job, 1).result() == 2
            assert "{module}" not in sys.modules, "looking has loaded it"
            assert isinstance(pool.submit(job, 0).exception(), ImportError)
            loaded = __import__("importlib").import_module("{module}")
            loaded.RATE = 3
            assert pool.submit(job, 1).result() == 3
            loaded.RATE = 4
            assert list(pool.map(job, [1])) == [job(1)] == [4]
            loaded.RATE = 5
            assert pool.submit(job, 1).result() == 5 and fixed.submit(job, 1).result() == 2
    """)


@on_both_platforms
def test_a_lazy_name_gets_the_value_that_its_module_has_by_then(programs, write_helpers):
    programs.run("""
        lazy from helper import RATE
        import helper
        with Pool(1) as pool:
            assert pool.submit(lambda: helper.scale(1)).result() == 2
            helper.RATE = 3
            assert pool.submit(lambda: RATE).result() == RATE == 3
    """)


@pytest.mark.parametrize(("statement", "call", "module"), IMPORTS)
def test_a_checkpoint_counts_what_is_behind_a_lazy_import(programs, write_helpers, statement, call, module):
    source = f"""
        import warnings; warnings.simplefilter("ignore"); sys.dont_write_bytecode = True
        {statement}
        def job(n): return print("ran") or {call}
        with Pool(1) as pool:
            print(*pool.map(job, [1], checkpoint="kept"))
        assert "{module}" not in sys.modules, "looking has loaded it"
    """
    outputs = []
    for rate in 2, 2, 3:
        write_helpers(rate)
        outputs.append(programs.run(source, noisy=True)[0].split())
    assert outputs == [["ran", "2"], ["2"], ["ran", "3"]]


def test_a_checkpoint_tells_two_lazy_libraries_apart_and_bears_their_loading(programs):
    source = textwrap.dedent("""
        lazy from statistics import {} as middle
        def job(n): return print("ran") or middle([0, 0, n])
        with Pool(inline=True) as pool:
            print(*pool.map(job, [3, 6], checkpoint="kept"))
    """)
    assert programs.run(source.format("mean")).split() == ["ran", "ran", "1", "2"]
    assert programs.run(source.format("mean")).split() == ["1", "2"]
    assert programs.run(source.format("median"), env={"PYTHONWARNINGS": ""}, noisy=True)[0].split()[2:] == [
        "0",
        "0",
    ]


@on_both_platforms
def test_a_library_that_loads_its_own_lazy_import_has_not_changed(programs):
    programs.run("""
        import concurrent.futures
        def job(): return os.getpid(), concurrent.futures.ProcessPoolExecutor.__name__
        with Pool(1) as pool:
            first = pool.submit(job).result()
            job()
            assert pool.submit(job).result() == first
    """)


@on_both_platforms
@pytest.mark.parametrize("follow", [True, False])
def test_a_sentinel_keeps_its_identity(programs, follow):
    (programs.folder / "own.py").write_text("THEIRS = sentinel('THEIRS')")
    programs.run(f"""
        from dataclasses import MISSING
        from own import THEIRS
        UNSET, _ODD = sentinel("UNSET"), sentinel("odd", repr="<odd>")
        ALIAS = UNSET
        class Box:
            EMPTY = sentinel("Box.EMPTY")
        def every(): return [UNSET, _ODD, ALIAS, Box.EMPTY, THEIRS, MISSING]
        def job(given, default=UNSET):
            return given == every() and default is UNSET, repr(given), every()
        with Pool(1, follow={follow}) as pool:
            assert pool.submit(list, every()).result() == every()
            assert pool.submit(job, every()).result() == (True, repr(every()), every())
            LATE = sentinel("LATE")
            assert list(pool.map(lambda each: each is LATE and LATE, [LATE, UNSET] * 20)) == [LATE, False] * 20
            for _ in range(2):
                assert list(pool.map(lambda n: UNSET, [1], checkpoint="kept")) == [UNSET]
    """)


@on_both_platforms
def test_a_frozen_dict_is_a_plain_value(programs):
    programs.run("""
        SETTINGS = frozendict(sizes=[1])
        def job(): return os.getpid(), SETTINGS
        with Pool(1) as pool:
            worker, _ = pool.submit(job).result()
            SETTINGS["sizes"].append(2)
            assert pool.submit(job).result() == (worker, frozendict(sizes=[1, 2]))
            SETTINGS |= {"more": 3}
            assert pool.submit(job).result() == (worker, SETTINGS)
    """)
