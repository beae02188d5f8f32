"""Arrays that travel by reference: views of mapped files, and shared arrays."""

import gc
import mmap
import os
import signal
import tempfile
from functools import partial
from pickle import PicklingError, UnpicklingError

import numpy as np
import pandas as pd
import pytest

import mpqueue
from mpqueue._channel import heap
from mpqueue._codec import memory
from mpqueue._codec.arrays import goes_by_reference
from mpqueue._codec.memory import is_shared
from tests import jobs

MB = 1 << 20


def mapped(path, shape=(6, 700), offset=0):
    array = np.memmap(path, "i8", "w+", offset, shape)
    array[...] = np.arange(array.size).reshape(shape)
    return array


def bump(array):
    array += 1
    return array


def keep(array):
    jobs.kept = array


def give_back():
    return vars(jobs).pop("kept")[1:]


def kept_values():
    return set(jobs.kept.tolist())


VIEWS = [
    lambda array: array,
    lambda array: array[3],
    lambda array: array[::-2, 5::3].T,
    lambda array: np.asarray(array)[1:],
    lambda array: np.frombuffer(array.data, "u1")[8::8],
    lambda array: np.lib.stride_tricks.as_strided(array, (5,), (16,)),
    lambda array: np.ma.masked_array(array, np.arange(array.size) % 2)[1:],
    lambda array: array[2, 3, ...],
]


@pytest.mark.parametrize("offset", [0, 5000])
def test_writes_to_any_view_of_a_memmap_reach_the_file(pool, tmp_path, offset):
    ours, plain = mapped(tmp_path / "ours", offset=offset), mapped(tmp_path / "plain", offset=offset)
    results = [(pool.submit(bump, view(ours)).result(), bump(view(plain))) for view in VIEWS]
    results += zip(pool.map(bump, ours), map(bump, plain), strict=True)
    results += zip(pool.map(bump, iter(ours), chunksize=4), map(bump, plain), strict=True)
    pool.shutdown()
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "plain").read_bytes()
    for got, wanted in results:
        assert type(got) is type(wanted) and np.array_equal(got, wanted)
        assert got.flags.writeable and np.shares_memory(got, ours)


def test_a_memmap_arrives_as_one(pool, tmp_path):
    def look(array):
        array[1:].flush()
        return type(array[1:]), array.filename, array.offset

    array = mapped(tmp_path / "file", offset=8)
    assert pool.submit(look, array).result() == look(array)


def test_a_data_frame_over_a_memmap_is_not_copied(pool, tmp_path):
    frame = pd.DataFrame(mapped(tmp_path / "file"), copy=False)
    assert np.shares_memory(pool.submit(jobs.echo, frame).result().to_numpy(), frame.to_numpy())


def test_a_read_only_memmap_is_copied_on_write_for_each_job(make_pool, tmp_path):
    def scribble(array):
        in_file = str(tmp_path) in open("/proc/self/maps").read()  # noqa: SIM115
        return bump(array), in_file

    pool = make_pool(1)
    pool.submit(int).result()
    np.save(tmp_path / "file.npy", np.zeros((3, 2000)))
    array = np.load(tmp_path / "file.npy", mmap_mode="r")
    results = [pool.submit(scribble, array[1]).result() for _ in range(2)]
    results += pool.map(scribble, [array[1]] * 50)
    assert all(in_file and (bump(row) == 2).all() for row, in_file in results) and not array.any()


def test_private_memmaps_are_copied(pool, tmp_path):
    array = mapped(tmp_path / "file")
    edited = np.memmap(tmp_path / "file", "i8", "c")
    edited[0] = 77
    for private in edited, array.copy(), array[:0]:
        assert np.array_equal(pool.submit(bump, private).result(), private + 1)
    assert array[0, 0] == 0 and edited[0] == 77


@pytest.mark.parametrize("when", ["before submit", "before the start"])
def test_a_job_gets_the_file_that_was_mapped_whatever_became_of_its_path(
    make_pool, gate, tmp_path, monkeypatch, when
):
    def disturb():
        os.chdir("/")
        (tmp_path / "removed").unlink()
        (tmp_path / "renamed").rename(tmp_path / "other")
        (tmp_path / "new").write_bytes(bytes(MB))
        (tmp_path / "new").replace(tmp_path / "replaced")

    pool = make_pool(1)
    gate.block(pool, 1)
    monkeypatch.chdir(tmp_path)
    names = ["removed", "renamed", "replaced", "odd\nname"]
    arrays = [mapped(name) for name in names]
    if when == "before submit":
        disturb()
    futures = [pool.submit(bump, array) for array in arrays]
    if when != "before submit":
        disturb()
    gate.open()
    assert [future.result()[0, 0] for future in futures] == [array[0, 0] for array in arrays] == [1] * 4
    assert (tmp_path / "replaced").read_bytes() == bytes(MB)


def test_a_temporary_file_may_be_gone_before_the_job_starts(make_pool, gate):
    pool = make_pool(1)
    gate.block(pool, 1)
    with tempfile.NamedTemporaryFile() as file:
        futures = [pool.submit(bump, np.memmap(file.name, "i8", "r", shape=mapped(file.name).shape))]
        futures.append(pool.submit(bump, np.memmap(file.name, "i8", "r+")[700:]))
    gc.collect()
    gate.open()
    pool.shutdown()
    assert [future.result().flat[0] for future in futures] == [1, 701]


def test_a_truncated_file_fails_only_the_jobs_that_reach_beyond_its_end(make_pool, gate, tmp_path):
    pool = make_pool(1)
    gate.block(pool, 1)
    array = mapped(tmp_path / "file")
    waiting = pool.submit(bump, array[5])
    os.truncate(tmp_path / "file", array[0].nbytes)
    gate.open()
    with pytest.raises(UnpicklingError, match="truncated"):
        waiting.result()
    with pytest.raises(PicklingError, match="truncated"):
        pool.submit(bump, array[::-1]).result()
    assert pool.submit(bump, array[0]).result()[-1] == 700
    assert (tmp_path / "file").stat().st_size == array[0].nbytes


def test_a_memmap_that_a_job_made_outlives_its_folder(pool):
    def make():
        with tempfile.TemporaryDirectory() as folder:
            return mapped(f"{folder}/file")[1]

    future = pool.submit(make)
    pool.shutdown()
    assert bump(future.result()).tolist() == list(range(701, 1401))


def test_many_files_and_many_rows_use_few_descriptors_and_mappings(programs):
    programs.run("""
        import resource, numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

        def files(mode):
            return (np.memmap(str(number), "u1", mode, shape=8) for number in range(700))

        def mappings(rows):
            with open("/proc/self/maps") as maps:
                return maps.read().count("/rows")

        with Pool(1) as pool:
            gate = jobs.Gate("gate")
            gate.block(pool, 1)
            futures = [pool.submit(np.copyto, array, 3) for array in files("w+")]
            futures += [pool.submit(len, array) for array in files("r")]
            gate.open()
            assert [future.result() for future in futures] == [None] * 700 + [8] * 700
            for view in pool, pool.options(retries=1):
                assert set(view.map(lambda array: time.sleep(0.0002) or int(array[0]), files("r+"))) == {3}
            rows = np.memmap("rows", "u1", "w+", shape=(500, 5000))
            assert pool.submit(mappings, list(rows)).result() == 1
            assert pool.submit(mappings, list(np.memmap("rows", "u1", "r", shape=rows.shape))).result() == 1
            assert pool.submit(mappings, None).result() == 0
    """)


def test_writes_to_multiprocessing_memory_are_seen_and_results_outlive_it(programs):
    programs.run("""
        import multiprocessing, numpy as np
        from multiprocessing.shared_memory import SharedMemory

        def bump(array):
            array += 1
            return array

        with Pool(1) as pool:
            gate = jobs.Gate("gate")
            gate.block(pool, 1)
            dropped = pool.submit(bump, np.frombuffer(multiprocessing.RawArray("d", [5, 5])))
            raw, segment = multiprocessing.RawArray("d", 2), SharedMemory(create=True, size=16)
            futures = [pool.submit(bump, np.frombuffer(each)[1:]) for each in (raw, segment.buf)]
            other = SharedMemory(segment.name)
            segment.close()
            segment.unlink()
            gate.open()
        assert raw[:] == np.frombuffer(other.buf).tolist() == [0, 1]
        other.close()
        assert [future.result().tolist() for future in (dropped, *futures)] == [[6, 6], [1], [1]]
    """)


def test_it_is_known_which_arrays_are_shared_and_which_go_by_reference(tmp_path):
    with mpqueue.Pool(1) as pool, mpqueue.Pool(1) as other:
        file = mapped(tmp_path / "file")
        for array, shared, by_reference in [
            (np.zeros(4), False, False),
            (np.frombuffer(bytes(8)), False, False),
            (np.frombuffer(mmap.mmap(-1, 8, mmap.MAP_PRIVATE)), False, False),
            (np.memmap(tmp_path / "file", mode="c"), False, False),
            (file.copy(), False, False),
            (np.frombuffer(mmap.mmap(-1, 8)), True, False),
            (other.share(shape=4), True, True),
            (pool.share(shape=4), True, True),
            (file, True, True),
            (np.memmap(tmp_path / "file", mode="r"), True, True),
        ]:
            for view in array, array[::-1].T:
                assert (is_shared(view), goes_by_reference(view, pool._engine.caller_state)) == (
                    shared,
                    by_reference,
                )


def test_without_proc_a_memmap_is_believed_while_its_path_names_an_open_file(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "LINUX", False)
    array, replaced = mapped(tmp_path / "file", offset=5000), mapped(tmp_path / "replaced")
    (tmp_path / "new").write_bytes(bytes(MB))
    (tmp_path / "new").replace(tmp_path / "replaced")
    assert pool.submit(bump, array[1]).result()[0] == 701
    assert "read-only" in str(pool.submit(bump, replaced[1]).exception())
    assert (array[1, 0], replaced[1, 0]) == (701, 700)


def test_an_inline_pool_treats_memmaps_alike(tmp_path):
    array = mapped(tmp_path / "file")
    with mpqueue.Pool(inline=True) as pool:
        assert np.shares_memory(pool.submit(bump, array).result(), array)
        assert pool.submit(bump, np.memmap(tmp_path / "file", "i8", "r")).result()[0] == 2
    assert array[0, 0] == 1


# The life of a shared array


def meter(pool):
    """A function that tells how many megabytes the pool's shared memory takes, also after it has closed."""
    file = os.fdopen(os.dup(pool._engine.caller_state.arena.files[0]), "rb")
    return file, lambda: os.fstat(file.fileno()).st_blocks * 512 // MB


def test_an_array_lives_while_a_worker_keeps_it_and_goes_when_that_is_killed(make_pool):
    pool = make_pool(1)
    pid = pool.submit(os.getpid).result()
    file, used = meter(pool)
    with file:
        pool.submit(keep, pool.share(np.full(MB, 1))).result()
        pool.share(np.full(MB, 2))
        assert pool.submit(kept_values).result() == {1} and used() == 8
        os.kill(pid, signal.SIGKILL)
        jobs.eventually(lambda: pool.share(shape=1) is not None and used() == 0)


def test_a_result_may_be_a_view_of_an_array_that_the_caller_has_dropped(make_pool):
    pool = make_pool(1)
    pool.submit(int).result()
    held = pool.share(np.full(9999, 1))
    futures = []
    for array in held, pool.share(np.full(9999, 2)):
        pool.submit(keep, array).result()
        futures.append(pool.submit(give_back))
    del array
    pool.drain()
    pool.share(np.full(9999, 3))
    pool.shutdown()
    first, second = (future.result() for future in futures)
    assert np.shares_memory(first, held) and set(bump(second)) == {3}


def test_an_error_may_hold_a_view_of_an_item_that_the_caller_has_dropped(pool):
    def fail(array):
        raise ValueError(array)

    with pytest.raises(ValueError) as caught:
        list(pool.map(fail, (pool.share([value]) for value in (4, 5))))
    assert caught.value.args[0] == 4


def test_an_array_lives_while_a_fork_or_a_later_pool_has_inherited_it(programs):
    programs.run("""
        import numpy as np, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with Pool(1) as pool:
            jobs.kept = pool.share(np.full(9999, 1))
            with Pool(1, __import__("multiprocessing").get_context("fork")) as later:
                later.submit(int).result()
                inherited, jobs.kept = pool.share(np.full(9999, 2)), None
                reader, writer = os.pipe()
                if not (child := os.fork()):
                    os.read(reader, 1)
                    os._exit(int(inherited.min()))
                del inherited
                others = [pool.share(np.full(9999, 3)) for _ in range(2)]
                os.write(writer, b"x")
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
                assert later.submit(eval, "__import__('tests.jobs').jobs.kept.min()").result() == 1
    """)


def test_memory_comes_back_once_nobody_holds_it(make_pool):
    pool = make_pool(1)
    pool.submit(int).result()
    file, used = meter(pool)
    with file:
        for _ in range(20):
            assert pool.submit(bump, pool.share(shape=MB)).result()[0] == 1
            assert used() <= 16
        for _ in range(20):
            assert list(pool.map(partial(np.take, pool.share(shape=2 * MB)), [0])) == [0]
            assert used() <= 128
        small, large = pool.share(shape=1), pool.share(shape=MB)
        pool.shutdown()
        gc.collect()
        before = used()
        del large
        assert used() == before - 8 and bump(small) == 1


def test_small_arrays_share_mappings_and_take_no_descriptors(pool, monkeypatch):
    def counts():
        with open("/proc/self/maps") as maps:
            return np.array([len(maps.readlines()), len(os.listdir("/proc/self/fd"))])

    monkeypatch.setattr(heap, "UNPACKED", 8)
    pool.workers()  # each of which brings a descriptor, as it starts
    pool.submit(int).result()
    before = counts()
    arrays = [pool.share(np.full(number % 300, number)) for number in range(3000)]
    assert (counts() - before < [60, 2]).all()
    pool.submit(lambda: [bump(array) is None for array in arrays]).result()
    assert all(array.tolist() == [number + 1] * (number % 300) for number, array in enumerate(arrays))


def test_another_pools_shared_array_is_used_in_place_for_as_long_as_a_worker_keeps_it(make_pool):
    pool, other = make_pool(1), make_pool(1)
    array = other.share(np.full(5000, 1))
    pool.submit(bump, array[1:]).result()
    assert array[:2].tolist() == [1, 2]
    pool.submit(keep, array).result()
    del array
    gc.collect()
    later = [other.share(np.full(5000, 9)) for _ in range(4)]
    assert pool.submit(give_back).result()[:2].tolist() == [2, 2] and all(each[0] == 9 for each in later)


def test_writes_to_anonymous_shared_memory_arrive_or_fail(programs):
    programs.run(f"""
        import mmap, numpy as np
        EARLY = np.frombuffer(mmap.mmap(-1, 32))
        with Pool(1) as pool:
            error = pool.submit(np.copyto, EARLY[2:], 7).exception()
            assert EARLY.tolist() == [0, 0, 7, 7] if {programs.platform.fork} else "read-only" in str(error)
            late = np.frombuffer(mmap.mmap(-1, 32))
            late[0] = 3
            assert pool.submit(np.sum, late).result() == 3
            assert "read-only" in str(pool.submit(np.copyto, late, 7).exception())
    """)


def test_a_large_result_is_not_overwritten_while_any_view_of_it_lives(pool):
    def result(number):
        return pool.submit(np.full, 2 * MB, number, "u1").result()

    kept = [result(1), result(2)[5:], memoryview(result(3)), result(4).base]
    assert [result(number)[-1] for number in range(5, 20)] == list(range(5, 20))
    assert [each[-1] for each in kept] == [1, 2, 3, 4]
