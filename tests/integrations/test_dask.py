import textwrap

from tests.programs import EXHAUSTIVE

IMPORTS = """
    import ctypes, os, sys, time
    import dask, psutil, pytest
    import mpqueue
"""


def on_cluster(body, workers=1):
    """A program that runs `body` with a `client` of Dask worker processes on loopback."""
    return f"""
from distributed import Client, LocalCluster, get_worker
from mpqueue.integrations.dask import PoolPlugin

if __name__ == "__main__":
    loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0")
    cluster = LocalCluster(n_workers={workers}, threads_per_worker=2, **loopback)
    with cluster, Client(cluster) as client:
        dask_pids = client.run(os.getpid)
{textwrap.indent(textwrap.dedent(body), " " * 8)}
        assert client.run(os.getpid) == dask_pids
"""


def test_a_pool_is_a_scheduler(run_script):
    run_script(
        IMPORTS,
        """
        import dask.array, dask.bag

        def meet(index):
            open(f"here-{index}", "w").close()
            while not all(os.path.exists(f"here-{other}") for other in range(5)):
                time.sleep(0.005)
            return os.getpid()

        with mpqueue.Pool(5) as pool:
            total = dask.array.arange(1000, chunks=100).sum()
            squares = dask.bag.from_sequence(range(10), npartitions=3).map(lambda n: n * n)
            assert dask.compute(total, scheduler=pool) == (499500,)
            assert squares.compute(scheduler=pool) == [n * n for n in range(10)]
            pids = dask.compute(*map(dask.delayed(meet), range(5)), scheduler=pool)
            assert set(pids) == {worker.pid for worker in pool.workers()}
            with pytest.raises(mpqueue.WorkerCrashed):
                dask.delayed(ctypes.string_at)(0).compute(scheduler=pool)
            with pytest.raises(ZeroDivisionError):
                dask.delayed(divmod)(1, 0).compute(scheduler=pool)
        """,
    )


def test_a_task_fails_alone_and_the_dask_worker_keeps_its_data(run_script):
    body = """
        def overrun(fn, *args):
            # A short limit could also hit the other tasks, so this one seems to have begun long ago.
            mpqueue._worker.context.state.ring.row.started -= 1000 * 10**9
            fn(*args)

        client.register_plugin(PoolPlugin(time_limit=1000))
        held = client.scatter(b"nowhere else" * 1000)
        assert client.submit(os.getpid).result() not in dask_pids.values()

        failures = {
            client.submit(ctypes.string_at, 0): mpqueue.WorkerCrashed,
            client.submit(overrun, time.sleep, 600): mpqueue.JobTimeout,
            client.submit(overrun, sum, range(10**15)): mpqueue.JobTimeout,
            client.submit(sys.exit, 1): RuntimeError,
            client.submit(divmod, 1, 0): ZeroDivisionError,
        }
        others = client.map(lambda n: n * n, range(20))
        for future, error in failures.items():
            with pytest.raises(error):
                future.result()
        assert client.gather(others) == [n * n for n in range(20)]
        assert client.submit(len, held).result() == 12000
    """
    run_script(IMPORTS, on_cluster(body))


def test_tasks_that_need_the_dask_worker_stay_in_it(run_script):
    body = """
        import dask.array

        client.register_plugin(PoolPlugin())
        rows = dask.array.arange(64, chunks=8).reshape(8, 8).map_blocks(lambda block: block + 1)
        assert rows.rechunk((8, 1), method="p2p").compute().ravel().tolist() == list(range(1, 65))

        if EXHAUSTIVE:  # every process has to import pandas
            import dask.dataframe

            columns = {"key": [n % 7 for n in range(100)], "n": range(100)}
            table = dask.dataframe.from_dict(columns, npartitions=4)
            with dask.config.set({"dataframe.shuffle.method": "p2p"}):
                assert sorted(table.shuffle("key").compute().n) == list(range(100))
                assert table.set_index("key").compute().index.is_monotonic_increasing
                assert len(table.merge(table, on="n", broadcast=False).compute()) == 100

        with pytest.raises(Exception, match="No worker found"):
            client.submit(lambda: get_worker().name).result()
        with dask.annotate(executor="threads"):
            assert client.submit(lambda: get_worker().address).result() in dask_pids

        class Tally:
            home = None

            def __init__(self):
                self.home = get_worker().address

        tally = client.submit(Tally, actor=True).result()
        assert client.submit(lambda actor: actor.home, tally).result() == tally.home
    """
    run_script(IMPORTS, f"{EXHAUSTIVE = }", on_cluster(body, workers=2 if EXHAUSTIVE else 1))


def test_the_plugin_can_be_replaced_and_removed(run_script):
    body = """
        for wrong in ({"time_limit": -1}, {"max_memory": -1}):
            with pytest.raises(ValueError, match="-1"):
                PoolPlugin(**wrong)
        client.register_plugin(PoolPlugin())
        first = client.submit(os.getpid, pure=False).result()
        client.register_plugin(PoolPlugin(initializer=os.umask, initargs=(0o123,)))
        assert client.submit(os.umask, 0o123).result() == 0o123
        second = client.submit(os.getpid, pure=False).result()
        client.unregister_worker_plugin("mpqueue")
        assert client.submit(os.getpid, pure=False).result() in dask_pids.values()
        assert not psutil.pid_exists(first) and not psutil.pid_exists(second)
    """
    run_script(IMPORTS, on_cluster(body))


def test_the_server_of_locks_closes_while_it_is_between_two_connections(run_script):
    run_script("""
        import signal, time
        from mpqueue.integrations._dask_coordination import Server

        class Stalled(Server):
            def _accept(self):
                while not self._closing:
                    time.sleep(0.001)
                super()._accept()

        signal.alarm(20)
        Stalled(None).close()
        Server(None).close()
    """)


def test_a_store_reaches_its_target_under_a_lock(run_script):
    body = """
        import dask.array, numpy as np
        from dask.utils import SerializableLock

        class Table:
            '''Rewrites its whole file for each chunk, so it loses chunks unless the lock works.'''

            def __setitem__(self, place, chunk):
                assert mpqueue.current_job()
                whole = np.load("table.npy")
                time.sleep(0.01)
                whole[place] = chunk
                np.save("table.npy", whole)

        client.register_plugin(PoolPlugin())
        source = dask.array.arange(16, chunks=2) + 1
        for lock in True, SerializableLock():
            np.save("table.npy", np.zeros(16))
            dask.array.store(source, Table(), lock=lock)
            assert np.load("table.npy").tolist() == list(range(1, 17))

        held = dask.delayed(np.zeros)(16).persist()
        dask.array.store(source, held)
        assert held.compute().tolist() == list(range(1, 17))
    """
    run_script(IMPORTS, on_cluster(body))


def test_dasks_locks_and_the_like_work_in_tasks(run_script):
    run_script(
        IMPORTS,
        """
        import dask.array, distributed.utils, numpy as np
        from dask.utils import SerializableLock
        from distributed import Client, Event, Lock, MultiLock, Queue, Semaphore, Variable
        from mpqueue.integrations.dask import PoolPlugin

        # Dask names a cluster in one process after its route to the internet. This one stays on loopback.
        distributed.utils._get_ip = lambda *args, **kwargs: "127.0.0.1"

        def talk(questions, go):
            assert mpqueue.current_job() and not go.is_set()
            Queue("answers").put(questions.get() + Variable("offset").get())
            go.wait()
            with pytest.raises(RuntimeError, match="too often"):
                Semaphore(2).release()
            with Semaphore(2, "seats") as seats, MultiLock(["a", "b"]):
                return seats.get_value(), MultiLock(["b"]).acquire(blocking=False)

        def crash_with(lock):
            with lock:
                ctypes.string_at(0)

        def take(lock):
            taken = lock.acquire(blocking=False)
            if taken:
                lock.release()
            return taken

        with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address="127.0.0.1:0") as client:
            client.register_plugin(PoolPlugin())
            questions, go = Queue(), Event()
            Variable("offset").set(2)
            questions.put(40)
            talking = client.submit(talk, questions, go)
            assert Queue("answers").get(timeout=60) == 42
            go.set()
            assert talking.result() == (1, False)

            for lock in Lock(), SerializableLock():
                with lock:
                    assert not client.submit(take, lock, pure=False).result()
                assert client.submit(take, lock, pure=False).result()
                assert isinstance(client.submit(crash_with, lock).exception(), mpqueue.WorkerCrashed)
                assert lock.acquire(timeout=60)
                lock.release()

            assert client.submit(lambda: dask.array.ones(4).sum().compute()).result(timeout=60) == 4

            target = np.zeros(8)  # in a cluster that is all one process, Dask writes to the caller's own array
            stored = dask.array.store(dask.array.arange(8, chunks=2), target, return_stored=True)
            assert stored.compute().tolist() == target.tolist() == list(range(8))
        """,
    )
