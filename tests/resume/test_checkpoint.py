import asyncio
import contextlib
import dataclasses
import decimal
import marshal
import os
import random
import signal
import socket
import struct
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import mpqueue
from mpqueue._resume import checkpoint_file
from mpqueue._resume.checkpoint_file import CheckpointFile
from mpqueue._resume.signing import Signer
from tests.jobs import eventually, note, notes


class Job:
    """Calls a function, and notes each call in a file."""

    def __init__(self, log, fn):
        self.log, self.fn = str(log), fn

    def __call__(self, *args):
        note(self.log, "ran")
        return self.fn(*args)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.ckpt"


@pytest.fixture
def pool():
    with mpqueue.Pool(2) as pool:
        yield pool


@pytest.fixture
def run(pool, path, tmp_path):
    """Maps with the checkpoint. Returns the results, and how many items ran."""

    def run(fn, *iterables, on=pool, **options):
        before = len(notes(tmp_path / "log"))
        results = list(on.map(Job(tmp_path / "log", fn), *iterables, checkpoint=path, **options))
        return results, len(notes(tmp_path / "log")) - before

    return run


@pytest.fixture(params=["workers", "inline"])
def either(request, pool):
    with mpqueue.Pool(inline=True) as inline:
        yield pool if request.param == "workers" else inline


def test_a_later_run_does_only_what_is_missing_and_yields_all(run, either, caplog):
    run = partial(run, on=either)
    assert run(abs, range(0, -600, -2)) == (list(range(0, 600, 2)), 300)
    assert run(abs, [-2]) == ([2], 0)  # A shorter run loses nothing.
    assert run(abs, iter(range(0, -600, -1)), chunksize=50) == (list(range(600)), 300)
    results, ran = run(abs, [-1, -1.0, -3], with_input=True, ordered=False)
    assert (sorted(map(repr, results)), ran) == (["(-1, 1)", "(-1.0, 1.0)", "(-3, 3)"], 1)
    assert not caplog.text


def test_items_beyond_those_that_fit_in_memory_are_found_too(pool, path, monkeypatch):
    monkeypatch.setattr("mpqueue._resume.table._MOST_IN_MEMORY", 10)
    items = [n // 2 for n in range(3000)]
    first = list(pool.map(lambda _: os.urandom(8), items, checkpoint=path, version=1))
    assert list(pool.map(abs, items, checkpoint=path, version=1)) == first


def test_kept_and_missing_objects_may_alternate_in_any_way(run):
    tasks = [Task(np.full(3, n)) for n in range(1000)]
    some = random.Random(1).sample(tasks, 100) + tasks[400:600]
    known = len({*map(id, some)})
    for items, missing in (some, len(some)), (tasks, 1000 - known):
        expected = [task.source.sum() for task in items]
        assert run(lambda task: task.source.sum(), items) == (expected, missing)


def test_amap_resumes(pool, path):
    async def collect(items):
        return [each async for each in pool.amap(os.urandom, items, checkpoint=path)]

    first = asyncio.run(collect([8, 9]))
    assert asyncio.run(collect([9, 8, 7]))[:2] == first[::-1]


def test_failures_are_not_kept_and_equal_items_each_keep_their_own_result(run, tmp_path):
    def draw(_):
        if mpqueue.current_job().id.endswith("2") and not (tmp_path / "cure").exists():
            raise OSError
        return os.urandom(8)

    first, _ = run(draw, ["x"] * 5, errors="return")
    (tmp_path / "cure").touch()
    second, ran = run(draw, ["x"] * 5)
    assert (ran, len({*second}), second[:2] + second[3:]) == (1, 5, first[:2] + first[3:])
    assert run(draw, ["x"] * 5) == (second, 0)


def test_a_failure_of_an_earlier_stage_passes_through(pool, run):
    for expected in 1, 0:
        (failure, value), ran = run(abs, pool.map(int, ["x", "-1"], errors="return"), errors="return")
        assert (failure.item, value, ran) == ("x", 1, expected)


def test_a_change_is_announced_before_anything_is_lost(run, pool, path, caplog):
    run(partial(pow, 2), range(5))
    with pytest.raises(ZeroDivisionError):
        list(pool.map(abs, (1 // n for n in [0]), checkpoint=path))
    assert "discarding 5 results, because the function" in caplog.text
    assert run(partial(pow, 2), range(5))[1] == 0
    assert run(partial(pow, 3), range(3)) == ([1, 3, 9], 3)
    caplog.clear()
    assert (run(partial(pow, 3), range(3))[1], caplog.text) == (0, "")


def test_a_discard_names_the_argument_of_a_partial_however_often_it_changes(pool, path, caplog):
    for digits, expected in (1, 1.3), (2, 1.26), (1, 1.3):
        assert list(pool.map(partial(round, ndigits=digits), [1.256], checkpoint=path)) == [expected]
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "discarding 1 result, because the function's argument 'ndigits' has changed"
    ] * 2


def test_a_run_that_finds_no_items_loses_nothing(run, tmp_path):
    (drive := tmp_path / "drive").mkdir()
    (drive / "photo").touch()
    assert run(str, drive.glob("*"))[1] == 1
    drive.rename(tmp_path / "away")
    assert run(str, drive.glob("*")) == ([], 0)
    (tmp_path / "away").rename(drive)
    assert run(str, drive.glob("*")) == ([str(drive / "photo")], 0)


RATE = 1
LOADED = None


def scaled(n):
    global LOADED
    LOADED = [n]
    return n * RATE


def test_a_global_that_is_rebound_during_a_map_leaves_no_wrong_result(run, either, monkeypatch):
    def items():
        yield from range(3)
        monkeypatch.setitem(globals(), "RATE", 2)
        yield from range(3, 6)

    monkeypatch.setitem(globals(), "LOADED", None)
    run(scaled, items(), on=either, buffersize=1)
    globals().update(RATE=1, LOADED=None)
    results, ran = run(scaled, range(6), on=either)
    assert results == list(range(6)) and ran <= 4


def test_a_version_stands_in_for_the_function(run, caplog):
    assert run(abs, [-1], version=1) == ([1], 1)
    assert run(str, [-1, -2], version=1) == ([1, "-2"], 1)
    assert run(str, [-1, -2], version=2) == (["-1", "-2"], 2)
    assert "discarding 2 results, because version has changed" in caplog.text


def test_the_settings_that_bear_on_results_count(run):
    def through(job, call):
        return call()

    for settings in {}, {"initializer": str}, {"initializer": str, "initargs": [1]}, {"middleware": through}:
        with mpqueue.Pool(inline=True, **settings) as pool:
            assert [run(abs, [1], on=pool, version=1)[1] for _ in range(2)] == [1, 0]
    assert [run(max, [(1, 2)]), run(max, [1], [2])] == [([2], 1)] * 2


def test_with_a_seed_a_resumed_map_equals_one_that_was_never_stopped(run, pool):
    def draw(_):
        return random.random()

    for seed, items, expected in (1, "ab", 2), (1, "abc", 1), (1, "bac", 2), (2, "bac", 3):
        view = pool.options(seed=seed)
        assert run(draw, items, on=view) == (list(view.map(draw, items)), expected)


@dataclasses.dataclass
class Task:
    source: object


def test_the_class_of_an_item_counts(run, monkeypatch, caplog):
    for answer, expected in (1, 2), (1, 0), (2, 2):
        monkeypatch.setattr(Task, "answer", answer, raising=False)
        assert run(lambda task: task.answer, [Task(1), Task(2)]) == ([answer] * 2, expected)
    assert "discarding 2 results, because the class attribute 'Task.answer' has changed" in caplog.text


def test_an_item_runs_again_when_a_file_that_it_names_has_changed(run, either, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    items = ["a", tmp_path / "b", (1, ["c"]), {"file": Path("d")}, Task("e"), "later", "\0", "."]
    for name in "abcde":
        Path(name).write_text("1")
    assert [run(repr, items, on=either)[1] for _ in range(2)] == [8, 0]
    for name in "abcd":
        os.utime(name, ns=(1, 1))
    Path("e").unlink()
    assert run(repr, items, on=either) == (list(map(repr, items)), 5)
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "discarding 5 results, because a file that the item names has changed"
    ]
    Path("later").touch()
    assert run(repr, items, on=either)[1] == 1


def test_files_are_found_in_rows_and_tables(programs):
    programs.run(
        """
        import numpy, pandas, polars, pyarrow

        open("photo", "w").close()
        columns = {"file": ["photo", None]}
        frame, records = pandas.DataFrame(columns), numpy.array([("photo", 1)], "U9,i4")
        items = [frame, next(frame.iterrows()), records, records[0], pyarrow.table(columns), polars.DataFrame(columns)]
        with Pool(inline=True) as pool:
            draw = lambda: list(pool.map(lambda _: os.urandom(8), items, checkpoint="kept"))
            first, second = draw(), draw()
            jobs.note("photo", "edited")
            third = draw()
        assert first == second and not {*first} & {*third}
    """,
        noisy=True,
    )


HELD = None


@pytest.fixture
def holding(run, monkeypatch):
    """Maps inline, with a value in the global `HELD`."""

    def holding(value, *args, **options):
        monkeypatch.setitem(globals(), "HELD", value)
        with mpqueue.Pool(inline=True) as inline:
            return run(*args, on=inline, **options)

    return holding


def test_the_decimal_context_and_the_format_of_a_struct_count(holding):
    for digits, layout in (2, "b"), (3, "b"), (3, "i"):
        with decimal.localcontext() as context:
            context.prec = digits
            results, _ = holding(struct.Struct(layout), lambda n: (HELD.size, 1 / n), [decimal.Decimal(3)])
        assert results == [(struct.calcsize(layout), decimal.Decimal("0." + "3" * digits))]


def test_a_function_may_reach_an_open_archive_of_arrays(holding, tmp_path, caplog):
    for weights in [1], [2, 3]:
        np.savez(tmp_path / "weights.npz", all=weights)
        for expected in 1, 0:
            with np.load(tmp_path / "weights.npz") as archive:
                assert holding(archive, lambda name: HELD[name].tolist(), ["all"]) == ([weights], expected)
    assert "cannot tell" not in caplog.text


def test_reuse_past_an_object_that_cannot_be_looked_into_is_announced(holding, caplog):
    native = np.nditer(np.zeros(1))
    for version, warnings in (None, 0), (None, 1), (1, 1), (1, 1):
        holding(native, lambda _: HELD.itersize, [1], version=version)
        assert caplog.text.count("cannot tell whether the nditer in the global") == warnings


def test_a_file_that_the_input_writes_is_looked_at_when_its_item_comes(run, tmp_path):
    def items(text):
        (tmp_path / "page").write_text(text)
        yield tmp_path / "page"

    assert [run(Path.read_text, items(text))[0] for text in ("a", "bb")] == [["a"], ["bb"]]


def test_a_file_that_appears_beside_one_that_is_unchanged_counts(run, tmp_path):
    items = [(tmp_path / "photo", tmp_path / "sidecar")]
    for each in items[0]:
        each.touch()
        assert [run(repr, items)[1] for _ in range(2)] == [1, 0]


def test_a_path_counts_by_its_value_however_it_was_put_together(run):
    pieces = ["", ".", "..", "a", "/", "a/", "./a", "/a", "//a", "a/./b", "a/.", ".a", "\udcff"]

    def paths():
        return [Path(), *(Path(first, second) for first in pieces for second in pieces)]

    assert run(lambda each: each, paths())[0] == paths()
    assert run(lambda each: each, [Path(str(each)) for each in paths()]) == (paths(), 0)
    assert run(lambda each: each, ["a", ("a",), (Path("a"),), (["a"],)])[1] == 4


def test_files_count_as_they_were_when_the_job_ended(run, tmp_path):
    def edit(own, other):
        note(own, "edited")
        if other:
            note(other[1:], "edited later")

    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    with mpqueue.Pool(inline=True) as inline:
        assert run(edit, [a, b], [None, "!" + a], on=inline)[1] == 2
    assert run(edit, [a, b], [None, "!" + a])[1] == 1
    assert (notes(a), notes(b)) == (["edited", "edited later", "edited"], ["edited"])


def test_results_of_any_type_come_back(run, pool):
    @dataclasses.dataclass
    class Local:
        x: int

    def make(kind):
        return [Task(1), Local(2), np.eye(400), Image.new("RGB", (9, 9), "red"), lambda: 3, b"x", None][kind]

    run(make, range(7))
    (task, local, array, image, function, *rest), ran = run(make, range(7))
    assert (task, local, function(), rest, ran) == (Task(1), Local(2), 3, [b"x", None], 0)
    assert (array == np.eye(400)).all() and array.flags.writeable and image.getpixel((1, 1)) == (255, 0, 0)
    for expected in 2, 0:
        with mpqueue.Pool(1) as other:
            rows, ran = run(lambda row: row, list(other.share(np.eye(2))), on=other)
        assert (np.array(rows).tolist(), ran) == ([[1, 0], [0, 1]], expected)


def test_a_result_is_kept_before_the_reader_can_edit_it(run):
    run(list, ["a"])[0][0].clear()
    assert run(list, ["a"]) == ([["a"]], 0)


def test_a_result_that_no_longer_loads_is_done_again(run, monkeypatch, caplog):
    run(lambda n: Task(n) if n else n, [0, 1], version=1)
    monkeypatch.delitem(globals(), "Task")
    assert run(str, [0, 1], version=1) == ([0, "1"], 1)
    assert "item 1, and any like it, because it no longer loads" in caplog.text


def test_results_are_not_reused_if_the_jobs_write_to_a_shared_array(run, pool, caplog):
    for _ in range(2):
        out = pool.share(shape=4, dtype="i8")
        assert run(partial(np.put, out), range(4), range(4))[1] == 4
        assert out.tolist() == [0, 1, 2, 3]
    for _ in range(2):
        out = pool.share(shape=(2, 2), dtype="i8")
        assert run(lambda row: row.fill(1), list(out))[1] == 2
    assert "a shared array was written to" in caplog.text


def test_results_are_kept_whatever_the_reader_does(run, pool, path, gate, monkeypatch):
    monkeypatch.setattr("mpqueue._resume.checkpoint._PATIENCE", 60)
    pool.map(abs, range(10), checkpoint=path, version=1)
    pool.drain()
    assert run(abs, range(10), version=1)[1] == 0
    results = pool.map(lambda n: gate(n) if n == 11 else n, [10, 11], checkpoint=path, version=1)
    assert next(results) == 10
    gate.await_jobs()
    results.close()
    gate.open()
    assert run(abs, range(12), version=1) == (list(range(12)), 0)


def test_workers_wait_for_a_slow_disk(pool, path, tmp_path, monkeypatch):
    append, ahead = CheckpointFile.append, []

    def slowly(file, pieces):
        time.sleep(0.01)
        ahead.append(len(notes(tmp_path / "log")) - len(ahead))
        append(file, pieces)

    monkeypatch.setattr(CheckpointFile, "append", slowly)
    monkeypatch.setattr("mpqueue._engine.maps.batch.LARGEST_BATCH", 1)
    assert len(list(pool.map(Job(tmp_path / "log", abs), range(60), checkpoint=path))) == 60
    assert max(ahead) <= 16


def test_a_map_takes_the_file_over_from_one_whose_loop_was_left(run, pool, path, gate, monkeypatch):
    monkeypatch.setattr("mpqueue._resume.checkpoint._PATIENCE", 0.01)
    results = pool.map(gate, [1], checkpoint=path)
    gate.await_jobs()
    with pytest.raises(mpqueue.StoreError, match="in use by another map"):
        run(abs, [1])
    results.close()
    assert run(abs, [1]) == ([1], 1)
    gate.open()


def test_the_bar_counts_kept_results(run, capsys):
    run(abs, range(5))
    run(abs, range(8), progress="both")
    assert "both: 8/8" in capsys.readouterr().err


def test_the_file_does_not_grow_over_runs(run, path):
    sizes = []
    for version in range(4):
        run(bytes, range(1000, 1050), version=version)
        sizes.append(path.stat().st_size)
    assert max(sizes) == sizes[0]
    for version in range(4, 12):  # These never reach their end.
        with pytest.raises(ZeroDivisionError):
            run(bytes, (n + 0 // (1050 - n) for n in range(1000, 1051)), version=version)
    assert path.stat().st_size < 4 * sizes[0]
    assert (run(bytes, range(1000, 1050), version=11)[1], sorted(os.listdir(path.parent))) == (
        0,
        ["log", path.name],
    )


def test_a_file_that_is_cut_short_or_damaged_gives_no_wrong_result(run, path):
    with mpqueue.Pool(inline=True) as inline:
        run(hex, range(3), on=inline, version=1)
        whole = path.read_bytes()
        for at in range(0, len(whole), 7):
            path.write_bytes(whole[:at])
            assert run(hex, range(3), on=inline, version=1)[0] == ["0x0", "0x1", "0x2"]
            assert run(hex, range(3), on=inline, version=1)[1] == 0
            if at > whole.index(b"\n"):
                path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
                assert run(hex, range(3), on=inline, version=1)[0] == ["0x0", "0x1", "0x2"]


def test_a_file_that_is_no_checkpoint_or_not_private_is_refused_and_unharmed(run, pool, path, tmp_path):
    for contents, message in (
        (b"notes", "not a checkpoint"),
        (b"mpqueue checkpoint, format 3\n", "newer format"),
    ):
        path.write_bytes(contents)
        with pytest.raises(mpqueue.StoreError, match=message):
            run(abs, [1])
        assert path.read_bytes() == contents
    path.write_bytes(b"")
    run(abs, [1])
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o620)
    with pytest.raises(mpqueue.StoreError, match="others may write to it"):
        run(abs, [1])
    os.mkfifo(tmp_path / "pipe")
    for other in tmp_path, tmp_path / "no" / "folder", tmp_path / "pipe":
        with pytest.raises(mpqueue.StoreError, match=f"checkpoint '{other}'"):
            pool.map(abs, [1], checkpoint=other)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_of_another_user_is_refused(run, path):
    run(abs, [1])
    os.chown(path, 1, 1)
    with pytest.raises(mpqueue.StoreError, match="it belongs to another user"):
        run(abs, [1])


def test_wrong_settings_are_refused_at_the_call(pool, path):
    with pytest.raises(TypeError, match="checkpoint must be the path"):
        pool.map(abs, [1], checkpoint=True)
    with pytest.raises(ValueError, match="needs checkpoint="):
        pool.map(abs, [1], version=1)
    with socket.socket() as handle, pytest.raises(TypeError, match="version must be a plain value"):
        pool.map(abs, [1], checkpoint=path, version=[handle])
    assert not path.exists()


BATCH = """
import dataclasses

@dataclasses.dataclass
class Square:
    value: int

def square(n):
    jobs.note("log", n)
    jobs.eventually(lambda: n or os.path.exists("go"), 100)
    return Square(n * n)

with Pool(2) as pool:
    results = pool.map(square, range(100), checkpoint="kept")
    jobs.eventually(lambda: pool.stats().succeeded >= 99 or os.path.exists("go"))
    print(flush=True)
    assert list(results) == [Square(n * n) for n in range(100)]
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_script_that_is_ended_behind_a_stuck_item_loses_only_that(programs, pool, tmp_path, number):
    first = programs.start(BATCH)
    first.stdout.readline()
    eventually(lambda: "0" in notes(tmp_path / "log"))
    with pytest.raises(mpqueue.StoreError, match="in use by another map"):
        pool.map(abs, [1], checkpoint=tmp_path / "kept")
    for child in psutil.Process(first.pid).children(recursive=True):
        assert not [file for file in child.open_files() if file.path.endswith("kept")]
    first.send_signal(number)
    first.communicate(timeout=20)
    eventually(lambda: not programs.survivors())
    (tmp_path / "go").touch()
    programs.run(BATCH)
    assert sorted(map(int, notes(tmp_path / "log"))) == [0, *range(100)]


def test_a_full_disk_ends_the_map_and_keeps_what_fitted(programs):
    programs.run("""
        import resource

        with Pool(2) as pool:
            pool.start()
            first = list(pool.map(os.urandom, [1000] * 10, checkpoint="kept"))
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            try:
                sys.exit(len(list(pool.map(os.urandom, [1000] * 100, checkpoint="kept"))))
            except mpqueue.StoreError as error:
                assert "checkpoint 'kept' cannot be written: File too large" in str(error), error
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert list(pool.map(os.urandom, [1000] * 100, checkpoint="kept"))[:10] == first
    """)


def test_the_order_of_a_dict_counts(run, caplog):
    items = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, [{1: 0, 2: 0}]]
    assert [run(repr, items) for _ in range(2)] == [(list(map(repr, items)), ran) for ran in (3, 0)]
    items = [items[1], items[1], [{2: 0, 1: 0}]]
    assert run(repr, items) == (list(map(repr, items)), 2)
    assert "item 0, and any like it, because a dict in the item has another order" in caplog.text


@pytest.mark.parametrize("shape", [str, Path, lambda path: (1, path), lambda path: {"made": Path(path)}])
def test_an_item_runs_again_when_a_file_that_its_result_names_has_changed(run, tmp_path, caplog, shape):
    def write(n):
        (tmp_path / f"{n}.txt").write_text("whole")
        return shape(f"{tmp_path}/{n}.txt")

    first, _ = run(write, range(3))
    (tmp_path / "0.txt").unlink()
    os.truncate(tmp_path / "1.txt", 2)
    assert run(write, range(3), outputs_count=False) == (first, 0)
    assert [run(write, range(3)) for _ in range(2)] == [(first, 2), (first, 0)]
    assert "discarding 2 results, because an output file is gone or has changed" in caplog.text


def test_a_file_that_several_results_name_counts_only_by_existing(run, tmp_path):
    def append(n):
        note(tmp_path / "table", n)
        return tmp_path / "table"

    assert [run(append, range(count))[1] for count in (3, 4, 4)] == [3, 1, 0]
    (tmp_path / "table").unlink()
    run(append, iter(range(4)), buffersize=1)
    assert sorted(notes(tmp_path / "table")) == list("0123")


@pytest.mark.parametrize("fill", [0, -1])
def test_results_are_out_of_date_once_their_memmap_has_been_made_anew(run, tmp_path, caplog, fill):
    def fill_rows(mode, count):
        out = np.lib.format.open_memmap(tmp_path / "out.npy", mode, "i4", (8, 10_000))
        if mode == "w+":
            out[:] = fill
        ran = run(lambda n: out[n].fill(n + 1), range(count), version=1)[1]
        assert out[:count, -1].tolist() == list(range(1, count + 1))
        return ran

    runs = ("w+", 4), ("r+", 8), ("r+", 8), ("w+", 2), ("r+", 8), ("r+", 8)
    assert [fill_rows(*each) for each in runs] == [4, 4, 0, 2, 6, 0]
    assert "discarding 8 results, because the memmap" in caplog.text


def test_a_memmap_that_is_made_anew_within_one_tick_of_the_clock_is_noticed(run, tmp_path):
    def fill_anew(times):
        out = np.memmap(tmp_path / "out", "i4", "w+", shape=(2, 100))
        if times:
            os.utime(out.filename, ns=times)
        return run(lambda n: out[n].fill(1), range(2), version=1)[1], out.all()

    assert fill_anew(None) == (2, True)
    assert fill_anew((0, (tmp_path / "out").stat().st_mtime_ns)) == (2, True)


def test_a_memmap_that_jobs_only_read_may_be_made_anew(run, tmp_path):
    for expected in 2, 0:
        table = np.memmap(tmp_path / "table", "i4", "w+", shape=2)
        table[:] = 7
        assert run(partial(np.take, table), range(2), version=1) == ([7, 7], expected)


def test_a_version_does_not_hide_writes_to_shared_memory(run, pool):
    for _ in range(2):
        out = pool.share(shape=2, dtype="i8")
        assert (run(partial(np.put, out), range(2), [5, 6], version=1)[1], out.tolist()) == (2, [5, 6])


@pytest.fixture
def fixed_modes(monkeypatch, tmp_path_factory):
    """Makes every file seem open to all, as on NTFS, apart from those in the home folder that it gives."""
    home, is_private = tmp_path_factory.mktemp("home"), checkpoint_file.is_private
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    monkeypatch.setattr(checkpoint_file, "is_private", lambda _: False)
    return home, lambda: monkeypatch.setattr(checkpoint_file, "is_private", is_private)


def test_a_disk_with_fixed_modes_resumes_and_loads_only_what_the_user_has_signed(run, path, fixed_modes):
    assert [run(hex, range(3), version=1)[1] for _ in range(2)] == [3, 0]
    with contextlib.closing(CheckpointFile(str(path), "")) as file:
        record = list(file.records())[-1]
        file._signer = Signer(b"another's")
        file.append(list(file.encode(*record[2:6], marshal.dumps("forged"))))
    assert run(hex, range(3), version=1) == (["0x0", "0x1", "0x2"], 0)


def test_a_file_that_cannot_be_trusted_there_is_refused_at_once_with_advice_that_works(
    run, path, fixed_modes
):
    home, move_to_a_disk_with_modes = fixed_modes
    (home / "mpqueue").touch()
    with pytest.raises(mpqueue.StoreError, match=r"could not be resumed.*another disk"):
        run(hex, range(3))
    (home / "mpqueue").unlink()
    assert run(hex, range(3))[1] == 3
    (home / "mpqueue/secret").unlink()
    with pytest.raises(mpqueue.StoreError, match=r"not signed with the secret.*copy it"):
        run(hex, range(3))
    move_to_a_disk_with_modes()
    assert [run(hex, range(4))[1] for _ in range(2)] == [1, 0]
