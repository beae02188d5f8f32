"""A job sees what the script saw at `submit`."""

from tests.programs import on_both_platforms


@on_both_platforms
def test_each_job_sees_the_globals_of_its_own_submit(programs):
    programs.run("""
        import argparse, dataclasses
        import numpy as np

        @dataclasses.dataclass
        class Config:
            size: int

        LEVEL, SETTINGS, ARGS, KERNEL, CONFIG = 0, {"q": [0]}, argparse.Namespace(n=0), np.zeros(3), Config(0)
        def helper(): return 0
        def job(_=None): return LEVEL, SETTINGS["q"][0], ARGS.n, KERNEL[1], CONFIG.size, helper()

        with Pool(1, queues={"default": 1, "urgent": 1000}) as pool:
            gate = jobs.Gate("gate")
            gate.block(pool, 1)
            futures, maps = [], []
            for n in range(4):
                if n:
                    LEVEL = SETTINGS["q"][0] = ARGS.n = KERNEL[1] = CONFIG.size = n
                    exec(f"def helper(): return {n}")
                futures.append(pool.options(queue="urgent" if n == 2 else "default").submit(job))
                maps.append(pool.map(job, iter(range(50))))
            gate.open()
            assert [future.result() for future in futures] == [(n,) * 6 for n in range(4)]
            assert [set(each) for each in maps] == [{(n,) * 6} for n in range(4)]
            del LEVEL
            assert isinstance(pool.submit(job).exception(), NameError)
    """)


def test_globals_are_reached_through_methods_arguments_decorators_and_tables(programs):
    programs.run("""
        import functools
        def traced(fn):
            @functools.wraps(fn)
            def wrapper(*args): return fn(*args)
            return wrapper
        class Base:
            @property
            def level(self): return LEVEL
        class Thing(Base): pass
        @traced
        def decorated(): return LEVEL
        @functools.cache
        def cached(n): return LEVEL
        LEVEL, THING, TABLE = 0, Thing(), {"f": lambda: [LEVEL for _ in "x"][0]}
        with Pool(2) as pool:
            for LEVEL in 1, 2:
                calls = [(decorated,), (cached, LEVEL), (getattr, Thing(), "level"), (lambda: THING.level,),
                         (lambda: TABLE["f"](),), (functools.partial(decorated),), (lambda f: f(), decorated)]
                assert [pool.submit(*call).result() for call in calls] == [LEVEL] * len(calls)
                for chunksize in None, 2:
                    assert set(pool.map(getattr, [Thing()] * 5, ["level"] * 5, chunksize=chunksize)) == {LEVEL}
    """)


@on_both_platforms
def test_what_is_defined_after_the_start_arrives_with_one_identity(programs):
    programs.run("""
        class Early:
            class Inner: pass
        with Pool(2) as pool:
            import collections, functools, xml.dom.minidom
            MISSING = object()
            Pair = collections.namedtuple("Other", "a b")
            class Node:
                kinds = []
                def __init_subclass__(cls): Node.kinds.append(cls)
            class Leaf(Node): pass
            class Oops(Exception): pass
            @functools.lru_cache(5)
            def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
            def job(value, default=MISSING):
                assert default is MISSING and isinstance(value, (Leaf, Pair, Early.Inner))
                return value, fib(30), xml.dom.minidom.parseString("<a/>").firstChild.tagName
            def oops(): raise Oops
            for value in Leaf(), Pair(1, 2), Early.Inner():
                came, *rest = pool.submit(job, value).result()
                assert type(came) is type(value) and rest == [832040, "a"]
            assert type(pool.submit(oops).exception()) is Oops and Node.kinds == [Leaf]
            old = Leaf()
            class Leaf: pass
            assert type(pool.submit(jobs.echo, old).result()) is type(old)
    """)


def test_what_the_initializer_and_jobs_store_stays_until_the_caller_changes_it(programs):
    programs.run("""
        MODEL, STATE, OTHER = None, {}, 0
        def load(value):
            global MODEL, ONLY_THERE
            MODEL = ONLY_THERE = STATE["value"] = value
        def job():
            STATE["calls"] = STATE.get("calls", 0) + 1
            return MODEL, ONLY_THERE, STATE["value"], STATE["calls"], OTHER
        with Pool(1, initializer=load, initargs=(7,)) as pool:
            assert pool.submit(job).result() == (7, 7, 7, 1, 0)
            OTHER = 1
            assert pool.submit(job).result() == (7, 7, 7, 2, 1)
            MODEL, ONLY_THERE = 8, threading.Lock()
            assert pool.submit(job).result() == (8, 7, 7, 3, 1)
    """)


def test_a_large_global_is_pickled_once_at_most(programs):
    out = programs.run("""
        class Table(dict):
            def __reduce__(self):
                print("pickled")
                return dict, (dict(self),)
        TABLE = Table.fromkeys(range(100_000), 1)
        def job(i): return TABLE[i] + LEVEL
        with Pool(2) as pool:
            for LEVEL in range(50):
                assert pool.submit(job, LEVEL).result() == 1 + LEVEL
    """)
    assert out.count("pickled") == (0 if programs.platform.fork else 1)


@on_both_platforms
def test_a_global_that_cannot_be_sent_is_named_with_what_ruled_out_a_fork(programs):
    programs.run("""
        mpqueue._engine.processes.launch.CAN_FORK = True
        LOCK = threading.Lock()
        def job():
            with LOCK: return "locked"
        with Pool(1, initializer=int) as pool:
            assert pool.submit(job).result() == "locked"
            LOCK = threading.Lock()
            assert "'LOCK'" in (message := str(pool.submit(job).exception())) and "after the pool" in message
        import multiprocessing
        with Pool(1, multiprocessing.get_context("spawn")) as pool:
            assert "'LOCK'" in (message := str(pool.submit(job).exception())) and "'spawn'" in message
            assert pool.submit(abs, -1).result() == 1
    """)


def test_loading_a_result_changes_nothing_in_the_caller(programs):
    programs.run("""
        COUNT = 0
        class Thing:
            label = "caller's"
        def job():
            global COUNT
            COUNT, Thing.label = 99, "worker's"
            return Thing(), job, lambda: COUNT
        before = job
        with Pool(1) as pool:
            thing, function, closure = pool.submit(job).result()
        assert (COUNT, Thing.label, type(thing), function, closure()) == (0, "caller's", Thing, before, 0)
    """)


@on_both_platforms
def test_settings_in_the_users_own_modules_are_seen(programs):
    (programs.folder / "config.py").write_text("QUALITY = 1\nSIZES = {'a': 1}\nNONE = object()\nTYPE = int\n")
    (programs.folder / "work.py").write_text(
        "import config\nfrom config import SIZES, NONE\n"
        "def job(default=NONE):\n"
        "    return config.QUALITY, SIZES['a'], SIZES is config.SIZES, default is config.NONE, config.TYPE\n"
    )
    (programs.folder / "later").mkdir()
    (programs.folder / "later" / "plugin.py").write_text("def job(): return 'plugin'\n")
    programs.run("""
        import config, work
        config.QUALITY = config.SIZES["a"] = 2
        config.TYPE = float
        with Pool(1) as pool:
            assert pool.submit(work.job).result() == (2, 2, True, True, float)
            sys.path.append(os.path.abspath("later"))
            import plugin
            assert pool.submit(plugin.job).result() == "plugin"
    """)


@on_both_platforms
def test_a_module_that_makes_a_pool_on_import_is_told_so(programs):
    (programs.folder / "eager.py").write_text(
        "import mpqueue\ndef job(): return Result()\nclass Result: pass\n"
        "with mpqueue.Pool(1) as pool:\n    error = pool.submit(job).exception()\n"
    )
    out = programs.run("import eager; print(eager.error)")
    assert out == "None\n" if programs.platform.fork else "uses a Pool when it is imported" in out


def test_a_job_runs_in_the_callers_working_directory(programs):
    programs.run("""
        home = os.getcwd()
        os.mkdir("inner")
        with Pool(1) as pool:
            pool.submit(os.chdir, "/")
            before = pool.submit(os.getcwd)
            os.chdir("inner")
            assert (before.result(), pool.submit(os.getcwd).result()) == (home, home + "/inner")
            os.rmdir(home + "/inner")
            assert pool.submit(abs, -1).result() == 1
            os.chdir(home)
    """)


def test_a_closure_is_captured_even_under_its_own_name(programs):
    programs.run("""
        def make(weights):
            def objective(): return weights[0]
            return objective
        weights = [1]
        objective = make(weights)
        with Pool(1) as pool:
            for weights[0] in 1, 2:
                assert pool.submit(objective).result() == weights[0]
    """)


def test_globals_are_reached_through_what_the_initializer_made(programs):
    programs.run("""
        class Model:
            def predict(self): return LEVEL
            def unused(self): return LOCK
        def load():
            global model
            model = Model()
        LEVEL = 1
        with Pool(1, initializer=load) as pool:
            LEVEL, LOCK = 2, threading.Lock()
            assert pool.submit(lambda: model.predict()).result() == 2
    """)


def test_old_values_of_a_global_are_let_go(programs):
    programs.run("""
        import weakref
        class Table(list): pass
        class Item:
            def method(self): return Item
        def job(item): return len(TABLE)
        with Pool(1) as pool:
            seen = []
            for size in range(9):
                TABLE = Table(range(size))
                seen.append(weakref.ref(TABLE))
                assert pool.submit(job, Item()).result() == size
            assert not any(table() is not None for table in seen[:-1])
    """)


def test_the_scripts_classes_and_dispatchers_work_as_they_do_in_the_caller(programs):
    programs.run("""
        import functools, pickle
        class Thing: pass
        @functools.singledispatch
        def kind(value): return "any"
        @kind.register
        def _(value: int): return "int"
        with Pool(1) as pool:
            assert type(pickle.loads(pool.submit(pickle.dumps, Thing()).result())) is Thing
            assert list(pool.map(kind, [1, ""])) == ["int", "any"]
    """)


def test_a_pool_at_the_top_of_a_module_runs_what_is_defined_below_it(programs):
    (programs.folder / "tasks.py").write_text(
        "import mpqueue\ndef above(x): return below(x)\npool = mpqueue.Pool(1)\n"
        "class Box(list): pass\nSCALE = 2\ndef below(x): return Box([x * SCALE])\n"
    )
    programs.run("""
        mpqueue._engine.processes.launch.CAN_FORK = True
        import tasks
        for fn in tasks.above, tasks.below:
            box = tasks.pool.submit(fn, 2).result()
            assert type(box) is tasks.Box and box == [4]
    """)
