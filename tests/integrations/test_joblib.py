import pytest

IMPORTS = """
    import os, time, warnings
    from pathlib import Path
    import psutil, pytest
    from joblib import Parallel, delayed, parallel_config
    import mpqueue, mpqueue.integrations.joblib

    warnings.simplefilter("error")
"""


def test_scikit_learn_gives_the_same_results_as_on_loky(run_script):
    run_script(
        IMPORTS,
        """
        from sklearn.datasets import load_iris
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import GridSearchCV, cross_val_score

        X, y = load_iris(return_X_y=True)

        def results(backend):
            forest = RandomForestClassifier(5, random_state=0, n_jobs=2)
            search = GridSearchCV(forest, {"max_depth": [1, 3]}, cv=2, n_jobs=2)
            with parallel_config(backend=backend):
                nested = cross_val_score(search, X, y, cv=3, n_jobs=2)
                search.fit(X, y)
                return list(nested), list(search.cv_results_["mean_test_score"]), list(search.predict(X))

        assert results("mpqueue") == results("loky")

        def in_a_job(*_):
            return float(mpqueue.current_job().attempt)

        with parallel_config(backend="mpqueue"):
            scores = cross_val_score(RandomForestClassifier(2), X, y, cv=2, scoring=in_a_job, n_jobs=2)
        assert list(scores) == [1, 1]
        """,
    )


def test_workers_are_reused_until_their_number_changes(run_script):
    done = run_script(
        IMPORTS,
        """
        def pids(workers):
            def meet(folder):
                (folder / str(os.getpid())).touch()
                while len(os.listdir(folder)) < workers:
                    time.sleep(0.005)
                return os.getpid()

            (folder := Path(str(time.time_ns()))).mkdir()
            return set(Parallel(workers, backend="mpqueue")(delayed(meet)(folder) for _ in range(workers)))

        import gc; gc.disable()  # the old workers must go without waiting for a collection
        first = pids(2)
        assert len(first) == 2 and os.getpid() not in first
        assert pids(2) == first
        assert len(pids(3) - first) == 3
        while any(map(psutil.pid_exists, first)):
            time.sleep(0.01)
        """,
    )
    assert done.stderr == ""


@pytest.mark.parametrize(("form", "arrange"), [("generator", "list"), ("generator_unordered", "sorted")])
def test_generators_stream_side_by_side(run_script, form, arrange):
    run_script(
        IMPORTS,
        f"""
        import itertools

        with parallel_config(backend="mpqueue", n_jobs=2):
            endless = Parallel(return_as={form!r})(delayed(abs)(-n) for n in itertools.count())
            squares = Parallel(return_as={form!r})(delayed(pow)(n, 2) for n in range(5000))
            assert next(endless) >= 0
            with pytest.warns(UserWarning, match="cancelled|not used"):
                endless.close()
            assert {arrange}(squares) == [n * n for n in range(5000)]
        """,
    )


@pytest.mark.parametrize("inner", [None, "mpqueue"])
def test_calls_nest(run_script, inner):
    done = run_script(
        IMPORTS,
        f"""
        def row(n):
            return Parallel(2, backend={inner!r})(delayed(pow)(n, power) for power in range(3))

        with parallel_config(backend="mpqueue", n_jobs=2):
            assert Parallel()(delayed(row)(n) for n in range(4)) == [[1, n, n * n] for n in range(4)]
        """,
    )
    assert done.stderr == ""


def test_a_failure_is_raised_and_ends_the_other_calls(run_script):
    run_script(
        IMPORTS,
        """
        import ctypes, multiprocessing, threading

        def hang():
            Path("hanging").touch()
            time.sleep(600)

        def fail():
            while not Path("hanging").exists():
                time.sleep(0.005)
            raise KeyError("no such row")

        with parallel_config(backend="mpqueue", n_jobs=2):
            with pytest.raises(KeyError, match="no such row"):
                Parallel()([delayed(hang)(), delayed(fail)(), delayed(hang)()])
            with pytest.raises(mpqueue.WorkerCrashed, match="SIGSEGV"):
                Parallel()(delayed(ctypes.string_at)(0) for _ in range(2))
            with pytest.raises(Exception, match="lock"):
                Parallel()(delayed(id)(item) for item in [*range(50), threading.Lock()])
            with pytest.raises(multiprocessing.TimeoutError):
                Parallel(timeout=0.1)(delayed(hang)() for _ in range(2))
            assert Parallel()(delayed(abs)(-n) for n in range(3)) == [0, 1, 2]
        """,
    )


def test_the_scripts_classes_and_arrays_travel_and_memmaps_stay_shared(run_script):
    run_script(
        IMPORTS,
        """
        from dataclasses import dataclass
        import numpy as np

        @dataclass
        class Point:
            x: int

        def fill(holder, value):
            holder["view"][...] = value
            holder["view"].flush()

        with parallel_config(backend="mpqueue", n_jobs=2):
            moved = Parallel()(delayed(lambda point: Point(point.x + 1))(Point(n)) for n in range(2))
            assert moved == [Point(1), Point(2)]

            big = np.arange(1e6)
            double = delayed(lambda array: array.__imul__(2))
            for private in ({"max_nbytes": None}, {"mmap_mode": "c"}):
                for doubled in Parallel(**private)(double(big) for _ in range(3)):
                    assert np.array_equal(doubled, 2 * big)

            table = np.memmap("table", "int32", "w+", offset=12, shape=(4, 6))
            Parallel()(delayed(fill)({"view": table[:, column]}, column) for column in range(6))
            assert table.tolist() == [list(range(6))] * 4
            views = [table.T, table[::-1, ::-2], np.asarray(table)[1:], table[:0], table + 1]
            seen = Parallel()(delayed(np.ndarray.tolist)(view) for view in views)
            assert seen == [view.tolist() for view in views]
        """,
    )


def test_a_large_array_is_shared_read_only_for_the_length_of_a_call(run_script):
    run_script(
        IMPORTS,
        """
        import numpy as np

        def place(array):
            # The file under the array, its offset there, and whether it can be written.
            for line in open("/proc/self/maps"):
                span, _, offset, _, inode, *_ = line.split()
                start, end = (int(edge, 16) for edge in span.split("-"))
                if start <= array.ctypes.data < end:
                    return int(inode), int(offset, 16) + array.ctypes.data - start, array.flags.writeable

        big = np.arange(1e6).reshape(1000, 1000)
        dates = np.arange(10**6).astype("datetime64[s]")
        with Parallel(2, backend="mpqueue", batch_size=1) as parallel:
            [(inode, _, writable)] = set(parallel(delayed(place)(big) for _ in range(6)))
            assert inode and not writable
            for _ in range(2):
                arrays = [big, big, big.T, big[::-2], dates, np.zeros(10**6, "i4,f2"), big.astype(object)]
                results = parallel(delayed(lambda array: array)(array) for array in arrays)
                assert all(map(np.array_equal, results, arrays))
                results[0] += 1
                assert np.array_equal(results[1], big)
                big += 1
            firsts = parallel(delayed(np.max)(np.full(200_000, n)) for n in range(50))
            assert firsts == list(range(50))
        """,
    )


def test_settings_reach_the_pool(run_script):
    run_script(
        IMPORTS,
        """
        def blas_threads():
            import numpy, threadpoolctl
            return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

        with parallel_config(backend="mpqueue", n_jobs=2, inner_max_num_threads=2):
            assert Parallel()([delayed(blas_threads)()]) == [{2}]
        with parallel_config(backend="mpqueue", n_jobs=2, max_tasks_per_child=1):
            assert len(set(Parallel(batch_size=1)(delayed(os.getpid)() for _ in range(4)))) == 4
        greeted = Parallel(2, backend="mpqueue", initializer=os.umask, initargs=(0o123,))
        assert greeted([delayed(os.umask)(0o123)]) == [0o123]
        """,
    )


def test_calls_see_the_state_that_a_plain_call_would(run_script):
    run_script(
        IMPORTS,
        """
        import decimal, sys
        import numpy as np

        Path("config.py").write_text("RATE = 1")
        sys.path.insert(0, ".")
        import config

        WEIGHTS = np.ones(100_000)

        def look(_):
            return config.RATE, WEIGHTS.sum(), decimal.getcontext().prec

        with parallel_config(backend="mpqueue", n_jobs=2):
            for config.RATE in 2, 3, 4:
                WEIGHTS *= 2
                decimal.getcontext().prec = config.RATE
                assert set(Parallel(batch_size=1)(delayed(look)(n) for n in range(30))) == {look(0)}
        """,
    )


def test_no_keyword_of_parallel_is_ignored(run_script):
    run_script(
        IMPORTS,
        """
        import numpy as np

        def hog():
            held = b"x" * (400 << 20)
            time.sleep(600)

        def blas_threads():
            import threadpoolctl
            return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

        def file_under(array):
            for line in open("/proc/self/maps"):
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                if start <= array.ctypes.data < end:
                    return Path(line.split()[5]).parent, array.sum(), array.flags.writeable

        def run(call, n_jobs=2, **keywords):
            return Parallel(n_jobs, backend="mpqueue", **keywords)([call])[0]

        with pytest.raises(mpqueue.WorkerCrashed, match="max_memory"):
            run(delayed(hog)(), max_memory=100 << 20)
        assert run(delayed(blas_threads)(), inner_max_num_threads=2) == {2}
        with parallel_config(backend="mpqueue", n_jobs=2, initializer=os.umask, initargs=(0o111,)):
            assert Parallel(initargs=(0o123,))([delayed(os.umask)(0)]) == [0o123]

        folder = Path("copies").resolve()
        assert run(delayed(file_under)(np.ones(10**6)), temp_folder=folder) == (folder, 10**6, False)
        assert not os.listdir(folder)

        # Equal settings keep the workers.
        assert len({run(delayed(os.getppid)(), max_memory=int("9" * 10)) for _ in range(2)}) == 1

        for n_jobs in 1, 2:
            with pytest.raises(TypeError, match="max_memroy"):
                run(delayed(abs)(1), n_jobs, max_memroy=1)
        with pytest.raises(ValueError, match="mmap_mode"):
            run(delayed(abs)(1), mmap_mode="rw")
        with pytest.warns(RuntimeWarning, match="n_jobs=1.*max_memory"):
            assert run(delayed(abs)(-1), 1, max_memory=1 << 30) == 1
        """,
    )


def test_a_sparse_matrix_can_sort_itself_and_large_arrays_are_memmaps(run_script):
    run_script(
        IMPORTS,
        """
        import numpy as np
        from scipy import sparse

        columns = np.random.default_rng(0).integers(1000, size=400_000)
        matrix = sparse.csr_matrix((np.ones(len(columns)), columns, np.arange(2001) * 200))
        with parallel_config(backend="mpqueue", n_jobs=2):
            counts = Parallel()(delayed(sparse.csr_matrix.count_nonzero)(matrix) for _ in range(4))
            assert counts == [matrix.count_nonzero()] * 4
            [(kinds, back)] = Parallel()([delayed(lambda a: ({type(a), type(a[1:])}, a))(columns)])
        assert kinds == {np.memmap} and type(back) is np.ndarray and back.flags.writeable
        """,
    )
