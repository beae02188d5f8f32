"""Particular ways in which programs keep state, and what they are told where a job cannot see it."""

import pytest

from tests.programs import forked_only, on_both_platforms

CAUGHT = """
        import contextlib, warnings
        @contextlib.contextmanager
        def warned(*words):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                warnings.filterwarnings("ignore", ".*state has taken")  # That depends on the machine.
                yield
            texts = [str(each.message) for each in caught]
            assert len(texts) == 1 and all(word in texts[0] for word in words), texts
"""


def test_workers_start_at_the_first_use(programs):
    programs.run("""
        import psutil
        children = psutil.Process().children
        with Pool(2) as unused:
            unused.drain(), unused.stats(), unused.options(retries=1)
            assert not children() and threading.active_count() == 1
        assert [each.state for each in unused.workers()] == ["stopped"] * 2 and not children()
        for use in "start()", "workers()", "submit(abs, 1)", "map(abs, [1])":
            with Pool(1) as pool:
                eval(f"pool.{use}")
                assert children()
        Pool(1).stop(), Pool(1).shutdown(cancel_futures=True)
        with Pool(1) as pool:
            threads = [threading.Thread(target=lambda: pool.submit(abs, 1).result()) for _ in range(8)]
            [each.start() for each in threads], [each.join() for each in threads]
            assert len(children()) == 1 and pool.stats().succeeded == 8
    """)


def test_a_job_cannot_use_its_own_pool(programs):
    programs.run("""
        with Pool(1) as pool:
            error = pool.submit(lambda: pool.submit(abs, 1)).exception()
            assert "parent process" in str(error) or "'pool'" in str(error), error
    """)


def test_frames_tables_and_models_are_followed(programs):
    programs.run("""
        import numpy as np, pandas as pd
        from PIL import Image
        from sklearn.linear_model import LinearRegression
        FRAME = pd.DataFrame({"n": np.arange(50_000), "word": "a"})
        MODEL, PICTURE, LIMIT = LinearRegression().fit([[0], [1]], [0, 1]), Image.new("L", (400, 400)), 1
        def look():
            rows, pixel = len(FRAME.query("n < @LIMIT")), PICTURE.getpixel((0, 0))
            return FRAME.n.sum(), FRAME.word[7], list(FRAME), MODEL.predict([[2]]).item(), pixel, rows
        with Pool(1) as pool:
            for edit in ("0", "FRAME.loc[3, 'n'] = -9", "FRAME.loc[7, 'word'] = 'b'", "FRAME['new'] = 1.0", "LIMIT = 9",
                         "MODEL.fit([[0], [1]], [0, 3])", "MODEL.coef_ *= 2", "PICTURE.putpixel((0, 0), 5)"):
                exec(edit)
                assert pool.submit(look).result() == look(), edit
    """)


@on_both_platforms
def test_what_a_worker_stores_through_one_name_is_there_under_another(programs):
    programs.run("""
        CACHE = {}
        APP = {"cache": CACHE, "rate": 1}
        with Pool(1, initializer=lambda: APP["cache"].update(model="loaded")) as pool:
            pool.start()
            for APP["rate"] in 1, 2:
                job = lambda: (CACHE, APP["cache"] is CACHE, APP["rate"])
                assert pool.submit(job).result() == ({"model": "loaded"}, True, APP["rate"])
    """)


def test_reading_a_value_in_the_caller_does_not_send_it_again(programs):
    programs.run("""
        import copy, pathlib, pickle
        import numpy as np, pandas as pd
        class Holder: pass
        HOLDER = Holder()
        HOLDER.frame, HOLDER.path, HOLDER.calls = pd.DataFrame({"n": np.arange(9)}), pathlib.Path("a/b"), 0
        def count():
            HOLDER.calls += 1
            return HOLDER.calls
        with Pool(1) as pool:
            for expected in 1, 2, 3:
                assert pool.submit(count).result() == expected
                HOLDER.frame["n"].sum(), HOLDER.frame.loc[2], str(HOLDER.path), vars(HOLDER), copy.copy(HOLDER)
    """)


@forked_only
@pytest.mark.parametrize("edited", [False, True])
def test_a_large_value_that_a_later_job_reaches_is_sent_only_if_it_has_changed(programs, edited):
    programs.run(f"""
        import numpy as np
        TABLE = {{"weights": np.ones(1 << 20)}}
        with Pool(1) as pool:
            pool.start()
            TABLE["weights"][0] += {edited}
            place, total = pool.submit(lambda: (id(TABLE), TABLE["weights"].sum())).result()
        assert total == TABLE["weights"].sum() and (place != id(TABLE)) == {edited}
    """)


def test_a_loop_that_edits_a_large_array_between_submits_needs_no_wait(programs):
    programs.run("""
        import numpy as np
        WEIGHTS = np.zeros(1 << 20)
        with Pool(2) as pool:
            futures = []
            for WEIGHTS[0] in range(6):
                futures.append(pool.submit(lambda: WEIGHTS[0]))
            assert [future.result() for future in futures] == list(range(6))
    """)


@forked_only
@pytest.mark.parametrize("reached_first", [True, False])
def test_an_edit_that_can_neither_be_sent_nor_restart_the_pool_gets_one_warning(programs, reached_first):
    programs.run(
        CAUGHT
        + f"""
        STATE = {{"mark": 0}}
        with Pool(2, initializer=int) as pool:
            pool.submit((lambda: STATE["mark"]) if {reached_first} else os.getpid).result()
            STATE["rows"] = (row for row in ())
            with warned("'STATE'", "cannot be pickled", "initializer"):
                for STATE["mark"] in 1, 2:
                    assert set(pool.map(lambda _: STATE["mark"], range(9))) == {{0}}
    """
    )


def test_a_model_that_the_job_loads_itself_need_not_be_picklable(programs):
    programs.run("""
        MODEL = None
        class Lazy:
            model = None
        def predict():
            global MODEL
            MODEL = MODEL or threading.Lock()
            Lazy.model = Lazy.model or threading.Lock()
            return MODEL.locked(), Lazy.model.locked()
        for caller_first in False, True:
            with Pool(1, initializer=int) as pool:
                assert pool.submit(predict).result() == predict() == pool.submit(predict).result()
            Lazy.model = None
    """)


def test_a_value_that_cannot_be_sent_fails_only_the_jobs_that_use_it(programs):
    programs.run("""
        class Tool:
            def idle(self): return "fine"
            def busy(self): return len(SOURCE)
        with Pool(1, initializer=int) as pool:
            pool.start()
            SOURCE = [threading.Lock()]
            assert pool.submit(Tool().idle).result() == "fine"
            assert "'SOURCE'" in str(pool.submit(Tool().busy).exception())
            SOURCE[0] = 0
            assert pool.submit(Tool().busy).result() == 1
    """)


def test_a_global_in_shared_memory_is_written_to_or_fails_the_job(programs):
    programs.run("""
        import multiprocessing
        import numpy as np
        def shared(): return np.frombuffer(multiprocessing.RawArray("d", 2))
        EARLY, VALUE = shared(), multiprocessing.get_context("fork").Value("i")
        with Pool(1) as pool:
            pool.start()
            LATE, ANONYMOUS = pool.share(shape=2), np.frombuffer(__import__("mmap").mmap(-1, 16))
            for name, job in dict(EARLY=lambda: EARLY.fill(1), LATE=lambda: LATE.fill(1),
                                  ANONYMOUS=lambda: ANONYMOUS.fill(1)).items():
                error = pool.submit(job).exception()
                assert globals()[name][0] == 1 or (name == "ANONYMOUS" and "'ANONYMOUS'" in str(error)), name
            error = pool.submit(lambda: setattr(VALUE, "value", 1)).exception()
            assert VALUE.value == 1 or "'VALUE'" in str(error)
    """)


@forked_only
def test_an_object_that_needs_a_thread_of_the_callers_fails_the_job(programs):
    programs.run("""
        TOOLS = {"thread": threading.Thread(target=time.sleep, args=(1000,), daemon=True)}
        TOOLS["thread"].start()
        with Pool(1) as pool:
            error = pool.submit(lambda: TOOLS["thread"].join()).exception()
            assert "'TOOLS'" in str(error) and "a live thread" in str(error)
    """)


@forked_only
def test_a_file_that_is_open_for_reading_and_writing_gets_one_warning(programs):
    programs.run(
        CAUGHT
        + """
        with open("data", "w+b") as FILE, Pool(1) as pool, warned("'FILE'", "position"):
            assert list(pool.map(lambda _: FILE.read(), range(3))) == [pool.submit(lambda: FILE.read()).result()] * 3
    """
    )


@on_both_platforms
def test_modules_are_followed_however_the_code_gets_at_them(programs):
    (programs.folder / "app").mkdir()
    (programs.folder / "app" / "__init__.py").touch()
    (programs.folder / "app" / "config.py").write_text("RATE = 0\n")
    (programs.folder / "app" / "work.py").write_text(
        "import importlib, sys\nimport app.config\nfrom . import config\n"
        "def dotted(): return app.config.RATE\n"
        "def by_getattr(): return getattr(config, 'RATE')\n"
        "def by_vars(): return config.__dict__['RATE']\n"
        "def imported():\n    from .config import RATE\n    return RATE\n"
        "def imported_whole():\n    import app.config\n    return app.config.RATE\n"
        "def picked(): return importlib.import_module('app.config').RATE\n"
        "def listed(): return sys.modules['app.config'].RATE\n"
        "def evaluated(): return eval('config.RATE')\n"
    )
    programs.run("""
        import importlib, itertools, pathlib
        from app import config, work
        rates = itertools.count(1)
        with Pool(1) as pool:
            for name in "dotted by_getattr by_vars imported imported_whole picked listed evaluated".split():
                for config.RATE in next(rates), next(rates):
                    assert pool.submit(getattr(work, name)).result() == config.RATE, name
            config.RATE = -1
            assert pool.submit(getattr, config, "RATE").result() == -1
            pathlib.Path(work.__file__).write_text("def dotted(): return 'reloaded'")
            assert pool.submit(importlib.reload(work).dotted).result() == "reloaded"
    """)


def test_a_module_that_was_edited_on_disk_runs_as_the_caller_imported_it(programs):
    (programs.folder / "work.py").write_text("def job(): return 'as imported'\n")
    programs.run("""
        import pathlib, work
        pathlib.Path("work.py").write_text("def job(): return 'as edited since'")
        with Pool(1) as pool:
            assert pool.submit(work.job).result() == work.job()
    """)


def test_a_librarys_variable_that_the_job_names_is_followed(programs):
    programs.run("""
        import string
        from unittest import mock
        def look(): return string.digits, string.capwords("a b")
        with Pool(1) as pool:
            assert pool.submit(look).result() == look()
            with mock.patch("string.digits", "01"), mock.patch("string.capwords", lambda text: "patched"):
                assert pool.submit(look).result() == ("01", "patched")
            assert pool.submit(look).result() == look()
    """)


def test_a_cache_in_a_worker_lasts_until_what_it_depends_on_changes(programs):
    programs.run("""
        import functools, pathlib
        PATH, OTHER = pathlib.Path("a"), 0
        @functools.cache
        def load(): return PATH.read_text()
        def job(): return load(), OTHER
        with Pool(1) as pool:
            PATH.write_text("first")
            assert pool.submit(job).result() == ("first", 0) == job()
            PATH.write_text("second")
            OTHER = 1
            assert pool.submit(job).result() == ("first", 1) == job()
            load.cache_clear()
            assert pool.submit(job).result() == ("second", 1)
            PATH = pathlib.Path("b")
            PATH.write_text("third")
            assert pool.submit(job).result() == ("third", 1)
    """)


def test_a_list_of_futures_beside_a_job_that_uses_globals_is_harmless(programs):
    programs.run("""
        def double(n): return 2 * n
        def job(name, n): return globals()[name](n)
        futures, results = [], []
        with Pool(1) as pool:
            for n in range(2500):
                futures.append(pool.submit(job, "double", n))
                results.append(futures[-1].result())
            assert "'results'" in str(pool.submit(lambda: len(globals()["results"])).exception())
            assert pool.submit(lambda: len(results)).result() == 2500
        assert results == list(range(0, 5000, 2))
    """)


@on_both_platforms
def test_settings_are_followed_and_the_initializers_stay(programs):
    programs.run("""
        import decimal, logging, warnings
        import numpy as np
        from PIL import Image
        def look():
            try:
                warnings.warn("odd")
            except UserWarning:
                loud = True
            else:
                loud = False
            return (loud, decimal.getcontext().prec, np.geterr()["divide"], logging.getLogger("app").level,
                    sys.getrecursionlimit(), vars(Image)["MAX_IMAGE_PIXELS"], os.environ.get("SETTING"))
        with Pool(1, initializer=os.environ.update, initargs=({"OWN": "1"},)) as pool:
            for edit in ("0", "warnings.simplefilter('ignore')", "decimal.getcontext().prec = 5", "np.seterr('raise')",
                         "logging.getLogger('app').setLevel(15)", "sys.setrecursionlimit(4321)",
                         "Image.MAX_IMAGE_PIXELS = 7", "os.environ['SETTING'] = 'x'", "del os.environ['SETTING']"):
                exec(edit)
                assert pool.submit(look).result() == look(), edit
            with decimal.localcontext() as local:
                local.prec = 9
                inside = pool.submit(look)
            assert (inside.result()[1], pool.submit(look).result()[1]) == (9, 5)
            assert pool.submit(os.getenv, "OWN").result() == "1"
    """)


STREAMS = """
        import functools, random
        import numpy as np
        random.seed(1), np.random.seed(1)
        class Sampler:
            rng = random.Random(1)
        RNG, NESTED = np.random.default_rng(1), {"rng": np.random.RandomState(1)}
        def draw(own, _):
            return [each.random() for each in (random, np.random, RNG, NESTED["rng"], Sampler.rng, own)]
        job = functools.partial(draw, np.random.default_rng(2))
"""


def test_no_two_workers_maps_or_pools_repeat_each_others_numbers(programs):
    programs.run(
        STREAMS
        + """
        rows = []
        for _ in range(2):
            with Pool(2, max_tasks_per_child=4) as pool:
                rows += [*pool.map(job, range(6)), *pool.map(job, range(6))]
        assert [len(set(column)) for column in zip(*rows)] == [24] * 6
        assert RNG.random() == np.random.default_rng(1).random() and random.random() == random.Random(1).random()
        with Pool(1) as pool:
            assert pool.submit(lambda rng: rng.random(), RNG).result() == RNG.random()
    """
    )


def test_a_seeded_script_on_one_worker_repeats(programs):
    source = STREAMS + "        with Pool(1) as pool: print(list(pool.map(job, range(3))))"
    assert programs.run(source) == programs.run(source) != programs.run(source.replace("seed(1)", "seed(2)"))


def test_the_model_of_a_map_that_has_ended_is_let_go(programs):
    programs.run("""
        import gc
        class Model:
            def __call__(self, item): return item
        with Pool(1) as pool:
            for _ in range(5):
                list(pool.map(Model(), range(3)))
            assert pool.submit(lambda: sum(type(each) is Model for each in gc.get_objects())).result() <= 1
    """)


def test_a_service_and_a_durable_runner_see_the_program_as_it_was_at_their_start(programs):
    programs.run("""
        TABLE = dict.fromkeys(range(5000), 1)
        def total(): return sum(TABLE.values())
        def serve(worker):
            jobs.note("totals", total())
            raise ValueError
        mpqueue.events.logger.disabled = True
        with mpqueue.Service(serve, 1, restart_delay=0.01):
            jobs.eventually(lambda: "5000" in jobs.notes("totals"))
            TABLE[0], before = 2, len(jobs.notes("totals"))
            jobs.eventually(lambda: len(jobs.notes("totals")) > before + 2)
        assert set(jobs.notes("totals")) == {"5000"}
        with mpqueue.JobQueue(":memory:") as queue:
            task = queue.register("total", total)
            queue.start(1)
            for TABLE[0] in 2, 3:
                assert task.push().result(20) == 5001
    """)


def test_subclasses_weak_references_labels_and_hints_are_followed(programs):
    programs.run("""
        import typing, weakref
        class Plugin:
            __tablename__ = "a"
            parent: "Tree"
        class First(Plugin):
            def rate(self): return RATE
        class Tree: pass
        RATE, TREE = 1, Tree()
        TREE.size, TREE.leaf = 1, {"parent": weakref.ref(TREE)}
        def look():
            rates = [(cls.__name__, cls().rate()) for cls in Plugin.__subclasses__()]
            return rates, Plugin().__tablename__, TREE.leaf["parent"]().size
        with Pool(1) as pool:
            assert pool.submit(lambda: typing.get_type_hints(Plugin)).result() == {"parent": Tree}
            for edit in ("0", "RATE = 2", "class Second(Plugin): rate = lambda _: -RATE", "TREE.size = 2",
                         "Plugin.__tablename__ = 'b'"):
                exec(edit)
                assert pool.submit(look).result() == look(), edit
    """)


def test_a_class_that_is_sent_keeps_its_slots_and_its_members_their_attributes(programs):
    programs.run("""
        import dataclasses, enum, typing
        with Pool(1) as pool:
            pool.start()
            @dataclasses.dataclass(slots=True)
            class Point:
                x: int
            class Pair(typing.NamedTuple):
                x: int
            class Paper(enum.Enum):
                A4 = 210, 297
                def __init__(self, width, height): self.area = width * height
            job = lambda: (Point(1), Pair(2), Paper.A4.area)
            assert pool.submit(job).result() == job()
    """)


def test_what_the_program_drops_is_freed_in_the_caller_and_in_a_busy_worker(programs):
    programs.run("""
        import gc
        class Table(bytearray): pass
        def count():
            return sum(type(each).__name__ == "Table" for each in gc.get_objects())
        def local():
            class Local:
                table = Table(4 << 20)
            return lambda: len(Local.table)
        makers = {
            "a local class": "job = local()",
            "a class of the script": "class C{0}: table = Table(4 << 20)\\njob = lambda: len(C{0}.table)",
            "a global": "C{0} = Table(4 << 20)\\njob = lambda: len(C{0})",
        }
        for what, maker in makers.items():
            with Pool(1) as pool:
                pool.start()
                for number in range(32):
                    exec(maker.format(number))
                    assert pool.submit(job).result() == 4 << 20
                    globals().pop(f"C{number}", None)
                    gc.collect()
                assert count() < 12 and pool.submit(count).result() < 24, what
    """)


def test_the_installed_package_that_makes_the_pool_is_the_users_own(programs):
    package = programs.folder / "site-packages" / "tool"
    package.mkdir(parents=True)
    (package / "config.py").write_text("RATE = 1\ndef rate(): return RATE")
    (package / "__init__.py").write_text("import mpqueue\ndef make(): return mpqueue.Pool(1)")
    programs.run("""
        sys.path.append("site-packages")
        import tool.config
        with tool.make() as pool:
            for tool.config.RATE in 2, 3:
                assert pool.submit(tool.config.rate).result() == tool.config.RATE
    """)


@forked_only
def test_new_rows_are_reported_only_for_a_database_in_memory(programs):
    programs.run(
        CAUGHT
        + """
        import sqlite3
        MEMORY, FILE = sqlite3.connect(":memory:"), sqlite3.connect("rows.db")
        def count():
            return [each.execute("select count(*) from t").fetchone()[0] for each in (MEMORY, FILE)]
        for each in MEMORY, FILE:
            each.executescript("create table t(x); insert into t values (1)")
        with Pool(1, initializer=int) as pool:
            assert pool.submit(count).result() == [1, 1]
            FILE.executescript("insert into t values (2)")
            assert pool.submit(count).result() == [1, 2]
            MEMORY.executescript("insert into t values (2)")
            with warned("'MEMORY'"):
                pool.submit(count).result()
        MEMORY.close(), FILE.close()
    """
    )


@forked_only
def test_using_a_client_in_the_caller_is_no_edit(programs):
    pytest.importorskip("botocore")
    programs.run(
        """
        import botocore.session, warnings
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
        S3 = botocore.session.Session().create_client("s3", "us-east-1", **keys)
        def link(key):
            return S3.generate_presigned_url("get_object", {"Bucket": "bucket", "Key": key}).partition("?")[0]
        with Pool(1) as pool:
            for key in "a", "b":
                assert pool.submit(link, key).result() == link(key)
    """,
        env={"AWS_EC2_METADATA_DISABLED": "true"},
    )


@forked_only
def test_a_job_cannot_corrupt_an_archive_that_the_caller_writes(programs):
    programs.run(
        CAUGHT
        + """
        import gzip, lzma, tarfile, zipfile
        for opener, mode in (gzip.open, "wt"), (lzma.open, "wb"), (tarfile.open, "w"), (zipfile.ZipFile, "w"):
            with opener("out", mode) as OUT, Pool(1) as pool:
                error = pool.submit(lambda: OUT.close()).exception()
                assert "'OUT'" in str(error) and "corrupt" in str(error), error
        with gzip.open("out", "wt") as OUT, Pool(1) as pool, warned("'HOLDER'", "corrupt"):
            HOLDER = {"out": OUT, "rate": 1}
            del OUT
            assert pool.submit(lambda: HOLDER["rate"]).result() == 1
    """
    )


@on_both_platforms
def test_a_reload_that_adds_and_replaces_classes_is_followed(programs):
    programs.run("""
        import importlib, pathlib
        sys.dont_write_bytecode = True
        source = pathlib.Path("shapes.py")
        source.write_text("class Old: sides = 3\\ndef look(): return Old.sides")
        import shapes
        with Pool(1) as pool:
            assert pool.submit(shapes.look).result() == 3
            source.write_text("class Old: sides = 4\\nclass New(Old): pass\\ndef look(): return New(), New.sides")
            importlib.reload(shapes)
            shape, sides = pool.submit(shapes.look).result()
            assert type(shape) is shapes.New and sides == 4
    """)


def test_a_table_that_only_a_query_names_is_followed(programs):
    pytest.importorskip("duckdb")
    programs.run("""
        import duckdb, pandas as pd
        def total():
            return duckdb.connect().execute("select sum(n) from SALES").fetchone()[0]
        with Pool(1) as pool:
            for n in 1, 2:
                SALES = pd.DataFrame({"n": [n]})
                assert pool.submit(total).result() == n
    """)
