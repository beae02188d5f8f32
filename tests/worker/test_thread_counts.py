"""How many cores a pool takes there to be, and how many threads libraries use in its workers."""

import importlib.util

import pytest

from tests.programs import on_both_platforms


def needs(*libraries):
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{missing} is not installed")


@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [((), "5", 5), (("-X", "cpu_count=3"), "5", 3), (("-X", "cpu_count=default"), "5", 1), ((), "", 1)],
)
def test_the_default_worker_count_is_what_python_was_told(programs, flags, variable, expected):
    source = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with Pool() as pool:
            print(len(pool.workers()))
    """
    out = programs.run(source, command=(*flags, "program.py"), env={"PYTHON_CPU_COUNT": variable})
    assert int(out) == expected


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_wrong_count_of_cores_is_named(make_pool, monkeypatch, value):
    monkeypatch.setenv("PYTHON_CPU_COUNT", value)
    with pytest.raises(ValueError, match=f"PYTHON_CPU_COUNT .* got '{value}'"):
        make_pool()


@on_both_platforms
@pytest.mark.parametrize(
    ("env", "expected"), [({"OMP_NUM_THREADS": "1"}, 7), ({"POLARS_MAX_THREADS": "3"}, 3)]
)
def test_polars_gets_its_share_of_the_cores_or_the_users_count(programs, env, expected):
    source = """
        import polars
        with Pool(1) as pool:
            print(pool.submit(polars.thread_pool_size).result())
    """
    assert int(programs.run(source, env={"PYTHON_CPU_COUNT": "7"} | env)) == expected


@needs("numba")
@pytest.mark.parametrize("before", ["", "import numba", "import numba; numba.get_num_threads()"])
def test_numba_gets_its_share_of_the_cores_and_a_job_may_ask_for_more(programs, before):
    source = f"""
        {before}
        def job():
            import numba
            share = numba.get_num_threads()
            numba.set_num_threads(len(os.sched_getaffinity(0)))
            return share, numba.njit(lambda: numba.get_num_threads())() == len(os.sched_getaffinity(0))
        with Pool(1) as pool:
            assert pool.submit(job).result() == (1, True)
    """
    programs.run(source, env={"PYTHON_CPU_COUNT": "1", "NUMBA_THREADING_LAYER": "workqueue"})


@needs("numba")
def test_numbas_own_variable_stands(programs):
    source = """
        with Pool(1) as pool:
            print(pool.submit(lambda: __import__("numba").get_num_threads()).result())
    """
    assert int(programs.run(source, env={"PYTHON_CPU_COUNT": "1", "NUMBA_NUM_THREADS": "3"})) == 3


@needs("numba")
@on_both_platforms
def test_a_count_that_the_caller_gave_numba_stands(programs):
    source = """
        import numba
        numba.set_num_threads(2)
        with Pool(1) as pool:
            print(pool.submit(numba.get_num_threads).result())
    """
    assert int(programs.run(source, env={"PYTHON_CPU_COUNT": "1", "NUMBA_NUM_THREADS": "3"})) == 2


@needs("onnxruntime")
def test_onnx_runtime_gets_its_share_of_the_cores(programs):
    source = """
        import onnxruntime.datasets
        def job():
            before = len(os.listdir("/proc/self/task"))
            session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
            return 1 + len(os.listdir("/proc/self/task")) - before
        with Pool(1) as pool:
            print(pool.submit(job).result())
    """
    assert int(programs.run(source, env={"PYTHON_CPU_COUNT": "7"})) == 7


def test_a_program_with_no_numerical_library_does_not_pay_for_the_search(programs):
    programs.run("""
        import mmap
        with open("compiled", "wb+") as file:  # a name with "omp" in it
            file.truncate(1)
            mapped = mmap.mmap(file.fileno(), 1)
        with Pool(1) as pool:
            assert not pool.submit(eval, "'threadpoolctl' in __import__('sys').modules").result()
    """)


@pytest.mark.parametrize("count", [1, 2])
def test_openblas_starts_no_threads_in_a_worker_until_a_job_needs_them(programs, count):
    # A worker that loads OpenBLAS itself gets its share at once.
    at_first = 1 if programs.platform.fork else count
    programs.run(f"""
        import numpy as np, psutil

        def threads_around_a_product():
            before, matrix = psutil.Process().num_threads(), np.ones((300, 300))
            assert (matrix @ matrix == 300).all()
            return before, psutil.Process().num_threads() > 1

        with Pool(1, threads_per_worker={count}) as pool:
            assert pool.submit(threads_around_a_product).result() == ({at_first}, {count > 1})
    """)
