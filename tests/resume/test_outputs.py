"""`map(output=)`: an output is whole or absent."""

import asyncio
import contextlib
import dataclasses
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest

import mpqueue
from tests.jobs import eventually, segfault


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[False, True], ids=["workers", "inline"])
def either(request):
    with mpqueue.Pool(2, inline=request.param) as pool:
        yield pool


def tree(folder="out"):
    return {str(each): each.is_file() and each.read_text() for each in Path(folder).rglob("*")}


def write(item, path):
    Path(path).write_text(str(item))
    return path


@dataclasses.dataclass(frozen=True)
class Made:
    files: dict


def test_all_that_a_job_writes_moves_into_place_and_its_paths_become_final(either):
    def job(n, path):
        assert (path.name, path.parent.name[0], path.parent.parent) == (f"{n}.txt", ".", Path("out"))
        (path.parent / "masks").mkdir()
        return write(n, path), Made({"mask": str(write("m", path.parent / "masks" / path.name))})

    assert list(either.map(job, [1, 2], output=lambda n: Path(f"out/{n}.txt"), chunksize=2)) == [
        (Path(f"out/{n}.txt"), Made({"mask": f"out/masks/{n}.txt"})) for n in (1, 2)
    ]
    masks = {"out/masks": False, "out/masks/1.txt": "m", "out/masks/2.txt": "m"}
    assert tree() == {"out/1.txt": "1", "out/2.txt": "2", **masks}


def test_amap_and_several_iterables(either):
    async def collect():
        results = either.amap(lambda a, b, path: write(a + b, path), "ab", "xy", output="".join)
        return [each async for each in results]

    assert (asyncio.run(collect()), tree(".")) == (["ax", "by"], {"ax": "ax", "by": "by"})


def test_a_failure_leaves_the_old_output_alone_and_nothing_else(pool):
    def job(trouble, path):
        if trouble != "nothing":
            write("half", path)
            {"raise": lambda: 1 / 0, "crash": segfault, "slow": lambda: time.sleep(60)}[trouble]()

    troubles = ["raise", "crash", "nothing", "slow"]
    os.mkdir("out")
    before = {write("old", f"out/{each}"): "old" for each in troubles}
    for view, items, kinds in (
        (pool, troubles[:3], [ZeroDivisionError, mpqueue.WorkerCrashed, FileNotFoundError]),
        (pool.options(time_limit=0.5), ["slow"], [mpqueue.JobTimeout]),  # The others could hit a limit too.
    ):
        failures = view.map(job, items, output="out/{}".format, errors="return")
        assert ([type(each.error) for each in failures], tree()) == (kinds, before)


def test_no_output_replaces_another_or_the_input_of_another_item(either):
    for name in "abcd":
        write(name, name)
    os.symlink(".", "here")
    outputs = {"a": "here/d", "b": "b", "c": "x", "d": "./x", "e": "", "f": None}
    results = either.map(
        lambda item, path: write("new", path), list(outputs), output=outputs.get, errors="return"
    )
    causes = [
        "input of another item",
        "b",
        "x",
        "that of an earlier item",
        "ends with a name",
        "return a path",
    ]
    for result, cause in zip(results, causes, strict=True):
        assert cause in str(result.error) if len(cause) > 1 else result == cause
    assert [Path(name).read_text() for name in "abdx"] == ["a", "new", "d", "new"]


def test_an_output_may_be_a_folder_but_not_one_with_an_input(pool):
    def job(item, path):
        os.mkdir(path)
        write(item, f"{path}/{len(item)}")

    for item in "a", "bb":
        list(pool.map(job, [item], output=lambda _: "out"))
    [failure] = pool.map(job, ["out/2"], output=lambda _: "out", errors="return")
    assert (type(failure.error), tree(".")) == (ValueError, {"out": False, "out/2": "bb"})


def test_with_a_checkpoint_an_output_that_is_gone_changed_or_elsewhere_is_made_again(either):
    def job(n, path):
        write(n, path)
        write(n, f"{path}.json")

    def made(place, items=range(4)):
        before = either.stats().succeeded
        list(either.map(job, items, output=place.format, checkpoint="kept"))
        return either.stats().succeeded - before

    assert (made("out/{}"), made("out/{}")) == (4, 0)
    whole = tree()
    os.unlink("out/0")
    os.truncate("out/1", 0)
    os.unlink("out/2.json")
    assert (made("out/{}"), tree(), made("other/{}"), made("out/{}")) == (3, whole, 4, 0)
    # The sizes differ, since two writes within one tick of the clock leave the same time.
    assert ([made("one", [n]) for n in (1, 22, 1)], Path("one").read_text()) == ([1, 1, 1], "1")


def test_a_sweep_spares_the_folder_of_a_job_that_is_running(pool, gate):
    first = pool.map(lambda n, path: gate(write(n, path)), [1], output="out/{}".format)
    gate.await_jobs()
    assert list(pool.map(write, [2], output="out/{}".format)) == ["out/2"]
    gate.open()
    assert (list(first), tree()) == (["out/1"], {"out/1": "1", "out/2": "2"})


def test_a_kill_at_any_moment_leaves_no_output_half_written(programs):
    def outputs():
        files = list(Path("out").glob("[0-9]*"))
        assert all(each.read_bytes() == bytes([int(each.stem)]) * 1000 for each in files)
        assert all(each.with_suffix(".json").exists() for each in files)
        return len(files)

    command, moments = [str(Path(__file__).with_name("slow_writer.py"))], random.Random(0)
    for _ in range(6):
        process = programs.start("", command=command)
        assert process.stdout.readline() == "halfway\n"
        time.sleep(moments.uniform(0, 0.06))
        process.send_signal(signal.SIGSTOP)  # Otherwise it would clear up after its workers.
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        for each in sorted(programs.survivors(), key=lambda each: each.pid == process.pid):
            with contextlib.suppress(psutil.Error):
                each.send_signal(signal.SIGKILL)
        process.wait()
        eventually(lambda: not programs.survivors())
        assert outputs() < 200 and any(Path("out").glob(".mpqueue-*/0.bin"))
    Path("go").touch()
    programs.run("", command=command)
    assert outputs() == len(os.listdir("out")) == 200


@pytest.mark.parametrize("outputs", [["out/a", "out/a/b/c"], ["out/a/b/c", "out/a"]])
def test_no_output_lies_in_another(either, outputs):
    def job(item, path):
        os.mkdir(path)
        write(item, f"{path}/file")

    _, failure, _ = either.map(job, range(3), output=[*outputs, "out/d"].__getitem__, errors="return")
    assert "holds that of an earlier item, or lies in it" in str(failure.error)
    assert {*filter(tree().get, tree())} == {f"{outputs[0]}/file", "out/d/file"}


def test_an_output_that_a_later_run_has_replaced_is_made_again(either):
    write("", "photo")
    for quality in 80, 900, 80:
        list(either.map(lambda each: write(each[1], "small"), [("photo", quality)], checkpoint="kept"))
        assert Path("small").read_text() == str(quality)
    for note in "first", "second":  # The results of one run share the file, so none is done again.
        items = [("photo", 1), ("photo", 2)]
        list(either.map(lambda each: write(each[1], "log"), items, checkpoint="sweep"))
        assert (Path("log").read_text() == "first") == (note == "second")
        write(note, "log")
