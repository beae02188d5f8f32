"""A pool that does not follow shows jobs the program as it was when the workers started, as the standard pools do."""

import concurrent.futures

import pytest

import mpqueue
from tests.programs import forked_only, on_both_platforms

MAKERS = "mpqueue.ProcessPoolExecutor(1)", "Pool(1, follow=False)", "Standard(1)"
PRELUDE = "\n        from mpqueue.integrations.multiprocessing import Pool as Standard"


@on_both_platforms
@pytest.mark.parametrize("make", MAKERS)
def test_no_change_is_sent_but_the_function_that_is_given_runs(programs, make):
    programs.run(f"""{PRELUDE}
        RATE, TABLE = 1, {{"a": 1}}
        class Limits: side = 1
        def helper(): return 1
        def job(_): return RATE, TABLE["a"], Limits.side, helper(), os.environ.get("MODE"), os.getcwd()
        with {make} as pool:
            run = lambda fn: list(pool.map(fn, [0]))[0]
            before = run(job)
            assert before == job(0)
            RATE = TABLE["a"] = Limits.side = 2
            def helper(): return 2
            os.environ["MODE"] = "new"
            os.chdir("/")
            assert run(job) == before
            class Late:
                def rates(self): return RATE, LATE
            for LATE in 3, 4:
                assert run(lambda _: Late().rates()) == (1, LATE)
            def job(_): return "again", RATE
            assert run(job) == ("again", 1)
    """)


@on_both_platforms
def test_a_pool_that_has_been_idle_still_sends_no_change(programs):
    programs.run("""
        RATE = 1
        class App: pass
        APP = App()
        APP.scale = App.side = 1
        def job(): return RATE, APP.scale, App.side
        with Pool(1, follow=False) as pool:
            assert pool.submit(job).result() == (1, 1, 1)
            RATE = APP.scale = App.side = 2
            with (state := pool._engine.caller_state).mutex:
                state.trim()  # A pool does so after an idle second.
            assert pool.submit(job).result() == (1, 1, 1)
    """)


@on_both_platforms
def test_generators_still_get_their_own_streams_and_restart_brings_the_changes(programs):
    (programs.folder / "dice.py").write_text(
        "import random\nRNG = random.Random(1)\ndef roll(): return RNG.random()"
    )
    programs.run("""
        import dice, random
        RATE, RNG = 1, {"own": random.Random(1)}
        def draw(_): return RATE, RNG["own"].random(), dice.roll()
        with Pool(1, follow=False, max_tasks_per_child=1) as pool:
            assert [len(set(column)) for column in zip(*pool.map(draw, range(3)))] == [1, 3, 3]
            RATE = 2
            pool.restart()
            assert pool.submit(draw, 0).result()[0] == 2
    """)


@forked_only
def test_a_module_that_has_threads_keeps_what_the_program_has_put_in_it(programs):
    (programs.folder / "app.py").write_text(
        "import threading, time\nPLUGINS = []\nTIMER = threading.Timer(99, print)"
    )
    programs.run("""
        import app
        app.TIMER.start(), app.PLUGINS.append("loaded")
        with mpqueue.ProcessPoolExecutor(1) as pool:
            assert pool.submit(lambda: app.PLUGINS).result() == ["loaded"]
        app.TIMER.cancel()
    """)


def test_the_executor_is_a_pool_and_follow_must_be_a_boolean():
    assert issubclass(mpqueue.ProcessPoolExecutor, mpqueue.Pool) and issubclass(
        mpqueue.Pool, concurrent.futures.Executor
    )
    with pytest.raises(TypeError, match="follow must be True or False, got 'no'"):
        mpqueue.Pool(follow="no")
