"""A worker's settings follow the caller's, and what the worker set itself stays."""

import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
import time

import pytest

from tests.programs import ROOT

PRELUDE = """
import os, pickle, sys, warnings
from mpqueue._state.settings import SettingsReader, SettingsWriter
reader = SettingsReader()
def send(*values):
    import cloudpickle
    sys.stdout.buffer.write(cloudpickle.dumps(values))
def receive():
    return pickle.load(sys.stdin.buffer)
"""


def run(source, given=b""):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(source)],
        input=given,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert done.returncode == 0 and not done.stderr, done.stderr.decode()
    return done.stdout


# Each is a change, and an expression that shows it.
STANDARD = [
    ("os.environ['ADDED'] = '\\udcff'", "os.environ.get('ADDED')"),
    ("os.environ['RENAMED'] = os.environ.pop('ADDED')", "os.environ.get('RENAMED')"),
    ("del os.environ['PYTHONPATH']", "os.environ.get('PYTHONPATH')"),
    ("sys.argv.append('--fast')", "sys.argv[1:]"),
    ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    ("sys.set_int_max_str_digits(9000)", "sys.get_int_max_str_digits()"),
    ("tempfile.tempdir = '/elsewhere'", "tempfile.tempdir"),
    ("csv.field_size_limit(77)", "csv.field_size_limit()"),
    ("socket.setdefaulttimeout(7)", "socket.getdefaulttimeout()"),
    ("warnings.filterwarnings('ignore', 'odd', UserWarning)", "warnings.filters[:]"),
    ("logging.getLogger('a').setLevel(10)", "logging.getLogger('a.b').isEnabledFor(10)"),
    ("logging.root.setLevel(20)", "logging.getLogger('c').isEnabledFor(20)"),
    ("logging.disable(30)", "logging.getLogger('c').isEnabledFor(30)"),
    ("decimal.getcontext().prec = 6", "str(decimal.Decimal(1) / 3)"),
    ("decimal.getcontext().traps[decimal.Overflow] = False", "decimal.getcontext().traps[decimal.Overflow]"),
    ("decimal.setcontext(decimal.Context(rounding='ROUND_UP'))", "decimal.getcontext().rounding"),
]
if hasattr(time, "tzset"):  # conda-forge's Python 3.10 for Arm has none
    STANDARD.append(("os.environ['TZ'] = 'ABC-3'; time.tzset()", "time.localtime(0).tm_hour"))
LIBRARIES = [
    ("numpy.seterr(divide='raise')", "numpy.geterr()"),
    ("numpy.seterrcall(print)", "numpy.geterrcall()"),
    ("numpy.set_printoptions(precision=2)", "str(numpy.array([1 / 3]))"),
    ("numpy.set_printoptions(formatter={'int': hex})", "str(numpy.array([17]))"),
    ("PIL.Image.MAX_IMAGE_PIXELS = None", "PIL.Image.MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True", "PIL.ImageFile.LOAD_TRUNCATED_IMAGES"),
    ("PIL.PngImagePlugin.MAX_TEXT_CHUNK = 5", "PIL.PngImagePlugin.MAX_TEXT_CHUNK"),
    ("pandas.options.display.max_rows = 3", "pandas.get_option('display.max_rows')"),
    ("sklearn.set_config(assume_finite=True)", "sklearn.get_config()"),
]


@pytest.mark.parametrize(
    "modules, changes",
    [
        ("csv, decimal, logging, socket, tempfile, time", STANDARD),
        ("numpy, pandas, PIL.PngImagePlugin, sklearn", LIBRARIES),
    ],
    ids=["standard", "libraries"],
)
def test_each_change_is_noticed_and_can_be_applied_in_any_order(modules, changes):
    common = f"""
        import {modules}
        look = lambda: [eval(shown) for _, shown in {changes!r}]
    """
    steps = run(f"""{common}
        steps = [(reader.now(), look())]
        for change, _ in {changes!r}:
            exec(change)
            steps.append((reader.now(), look()))
            assert steps[-1][0] != steps[-2][0] and steps[-1][1] != steps[-2][1], change
            assert reader.now() is steps[-1][0]
        assert reader.now(thorough=True) is steps[-1][0]
        send(*steps)
    """)
    run(
        f"""{common}
        steps, writer = receive(), SettingsWriter({{}})
        for values, seen in [*steps, steps[0], steps[-1], *reversed(steps)]:
            writer.apply(values)
            assert look() == seen, (look(), seen)
        """,
        steps,
    )


def test_an_edit_inside_a_list_of_matplotlibs_is_noticed():
    run("""
        import matplotlib
        reader.now()
        matplotlib.rcParams["font.serif"].insert(0, "Mine")
        assert reader.now()["Matplotlib rcParams"]["font.serif"][0] == "Mine"
    """)


def test_a_thorough_reading_finds_what_has_no_cheap_check():
    run("""
        import locale, logging
        os.umask(0o022)
        writer = SettingsWriter(before := reader.now())
        os.umask(0o077)
        logging.root.level = 5
        locale.setlocale(locale.LC_TIME, "C.UTF-8")
        writer.apply(reader.now(thorough=True))
        writer.apply(before)
        assert (os.umask(0), logging.root.level) == (0o022, logging.WARNING)
        assert locale.setlocale(locale.LC_TIME) == "C"
    """)


def test_what_a_worker_set_stays_until_the_caller_changes_that_key():
    steps = run("""
        os.environ.update(A="caller", B="caller")
        start = reader.now()
        import numpy
        numpy.seterr(over="raise")
        os.environ["B"] = "changed"
        imported = reader.now()
        warnings.simplefilter("error", UserWarning)
        send(start, imported, reader.now())
    """)
    run(
        """
        start, imported, strict = receive()
        writer = SettingsWriter({})
        writer.apply(start)
        import numpy
        numpy.seterr(divide="ignore")
        os.environ.update(A="worker", B="worker")
        warnings.simplefilter("ignore", UserWarning)

        writer.apply(imported)
        assert (os.environ["A"], os.environ["B"]) == ("worker", "changed")
        assert (numpy.geterr()["divide"], numpy.geterr()["over"]) == ("ignore", "raise")
        warnings.warn("ignored")
        writer.apply(strict)
        try:
            warnings.warn("ignored")
        except UserWarning:
            writer.apply(start)
        assert (numpy.geterr()["divide"], numpy.geterr()["over"]) == ("ignore", "warn")
        warnings.warn("ignored")
        assert "ignore" in [each[0] for each in warnings.filters if each[2] is UserWarning]
        """,
        steps,
    )


def test_a_library_gets_its_settings_when_the_worker_imports_it_and_not_before():
    values = run("""
        import numpy, PIL.GifImagePlugin as gif
        numpy.seterr(all="raise")
        gif.LOADING_STRATEGY = gif.LoadingStrategy.RGB_ALWAYS
        warnings.simplefilter("ignore", (getattr(numpy, "exceptions", numpy).ComplexWarning, FutureWarning))
        send(reader.now())
    """)
    run(
        """
        SettingsWriter({}).apply(*receive())
        reader.now(thorough=True)
        assert not {"numpy", "PIL"} & set(sys.modules)
        import numpy, PIL.GifImagePlugin as gif
        assert numpy.geterr()["under"] == "raise" and gif.LOADING_STRATEGY == gif.LoadingStrategy.RGB_ALWAYS
        assert type(numpy.__loader__) is type(numpy.__spec__.loader) is type(pickle.__loader__)
        numpy.array([1j]).astype(float)
        """,
        values,
    )


def test_pillow_plugins_arrive_in_their_order_and_leave_again():
    steps = run("""
        from PIL import Image, ImageFile
        before = reader.now()
        class Thumbnail(ImageFile.ImageFile):
            format = "THUMB"
            def _open(self):
                self._mode, self._size = "L", (1, 1)
        Image.register_open("THUMB", Thumbnail, lambda start: start.startswith(b"BM"))
        Image.register_extension("THUMB", ".thumb")
        Image.preinit()
        reader.now()
        Image.register_save("PNG", lambda image, file, name: file.write(b"mine"))
        send(before, reader.now())
    """)
    run(
        """
        import io
        writer = SettingsWriter({})
        before, after = receive()
        from PIL import Image
        def saved(kind):
            Image.new("L", (2, 2)).save(file := io.BytesIO(), kind)
            return file
        def look():
            return Image.open(saved("BMP")).format, saved("PNG").getvalue()[:4], Image.EXTENSION.get(".thumb")
        for _ in range(2):
            writer.apply(after)
            assert look() == ("THUMB", b"mine", "THUMB")
            writer.apply(before)
            assert look() == ("BMP", b"\\x89PNG", None) and Image.EXTENSION[".png"] == "PNG"
        """,
        steps,
    )


def test_each_thread_reads_its_own_context():
    run("""
        import decimal
        from concurrent.futures import ThreadPoolExecutor
        decimal.getcontext().prec = 5
        precision = lambda: reader.now()["decimal context"]["prec"]
        with ThreadPoolExecutor(1) as other:
            assert [precision(), other.submit(precision).result(), precision()] == [5, 28, 5]
    """)


def test_a_library_is_not_read_until_its_import_has_finished(tmp_path):
    (tmp_path / "mpmath.py").write_text(
        "import __main__\nclass mp: prec = 1\nearly = __main__.reader.now()\n",
    )
    run(f"""
        sys.path.insert(0, {str(tmp_path)!r})
        import mpmath
        assert "mpmath precision" not in mpmath.early and reader.now()["mpmath precision"] == {{"prec": 1}}
    """)


def test_a_refused_value_fails_each_time_and_spoils_no_other():
    run("""
        writer = SettingsWriter(good := reader.now())
        bad = good | {"environment": good["environment"] | {"A": "set", "B": "\\0"}}
        refusals = 0
        for _ in range(2):
            try:
                writer.apply(bad)
            except ValueError:
                refusals += 1
        writer.apply(good)
        assert refusals == 2 and "A" not in os.environ
    """)


def test_an_interrupt_at_any_line_hides_no_change():
    interrupts = run("""
        import itertools, logging
        def trace(frame, event, arg):
            if next(lines) == stop:
                raise KeyboardInterrupt
            return trace
        reader.now()
        for stop in itertools.count(1):
            logging.root.setLevel(stop)
            lines = itertools.count(1)
            try:
                sys.settrace(trace)
                reader.now()
                sys.settrace(None)
                break
            except KeyboardInterrupt:
                assert reader.now()["log levels"]["root"] == (stop, False)
        send(stop)
    """)
    assert pickle.loads(interrupts)[0] > 50


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("kind", ["forked", "fresh"])
@pytest.mark.parametrize("follow", ["follows", "fixed"])
def test_jobs_see_the_configuration_of_jax_and_its_arrays_keep_their_precision(tmp_path, kind, follow):
    program = ROOT / "tests" / "state" / "jax_program.py"
    done = subprocess.run(
        [sys.executable, program, kind, follow], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stderr, done.stdout) == ("", "all held\n")
