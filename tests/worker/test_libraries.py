"""Libraries whose threads have run in the caller, and libraries that are not as mpqueue knows them."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import Platform

PROGRAM = Path(__file__).with_name("used_libraries.py")
LIBRARIES = ["dask", "xarray", "tokenizers", "rasterio"]


@pytest.fixture
def platform():
    return Platform(robust=True, fork=True)


@pytest.mark.parametrize(
    "name", ["executor", "executor_whose_thread_forks", "busy_executor", "thread_pool", *LIBRARIES]
)
def test_jobs_can_use_threads_that_the_caller_has_used(tmp_path, name):
    if name in LIBRARIES and not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    done = subprocess.run([sys.executable, PROGRAM, name], cwd=tmp_path, capture_output=True, text=True)
    assert not done.stderr, done.stderr
    assert done.stdout == "all held\n"


def test_a_library_that_lacks_every_name_costs_only_its_own_remedy(programs):
    programs.run("""
        import types
        from concurrent.futures import ThreadPoolExecutor
        from mpqueue._state.libraries import forking, settings
        THREADS = ThreadPoolExecutor(1)
        THREADS.submit(int).result()
        def is_fresh():
            with Pool(1) as pool:
                assert pool.submit(lambda: sum(range(4))).result() == 6
                return hasattr(pool.submit(int, "x").exception(), "__notes__")
        def empty(names):
            sys.modules.update({name: types.ModuleType(name) for name in names if name not in sys.modules})
        assert "asyncio.events" not in sys.modules
        empty(each.module for each in forking._TABLE if not each.is_active and each.module != "cv2")
        empty(each.module for each in settings.ROWS.values() if each.module.startswith(("PIL", "pandas", "jax")))
        assert not is_fresh()
        with Pool(1) as pool:
            assert pool.submit(lambda: THREADS.submit(abs, -1).result(10)).result() == 1
        empty(["jax._src.xla_bridge"])
        assert is_fresh()
    """)


def test_the_standard_library_may_drop_their_private_names(programs):
    (programs.folder / "own.py").write_text(
        "import concurrent.futures\nHELD = concurrent.futures.ProcessPoolExecutor()"
    )
    programs.run("""
        import random, own
        threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
        del own.HELD._executor_manager_thread, random._inst
        GENERATOR = random.Random(1)
        def draw(): return bool(own.HELD), GENERATOR.random()
        with Pool(1, max_tasks_per_child=1) as pool:
            first, second = pool.submit(draw).result(), pool.submit(draw).result()
        assert first[0] and first[1] != second[1]
    """)
