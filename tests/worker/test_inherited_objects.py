"""Which objects a fork's copy cannot stand in for."""

import contextlib
import io
import queue
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

from mpqueue._state.forking.files import shares_position
from mpqueue._state.libraries.threaded import needs_callers_thread


def test_a_thread_needs_the_caller_only_while_it_lives_and_an_executor_never():
    release = threading.Event()
    thread = threading.Thread(target=release.wait)
    with ThreadPoolExecutor() as executor:
        assert not needs_callers_thread(executor) and not needs_callers_thread(thread)
        executor.submit(int), thread.start()
        found = [needs_callers_thread(each) for each in (thread, queue.SimpleQueue())]
        found += [not needs_callers_thread(each) for each in (executor, *executor._threads)]
        release.set(), thread.join()
    assert all(found) and not needs_callers_thread(executor) and not needs_callers_thread(thread)


def test_only_a_file_that_is_open_both_ways_shares_its_position(tmp_path):
    (path := tmp_path / "file").touch()
    with contextlib.ExitStack() as stack:
        opened = {mode: stack.enter_context(open(path, mode)) for mode in ("r", "rb", "a", "r+", "ab+")}
        opened["temporary"] = stack.enter_context(tempfile.NamedTemporaryFile())
        opened["archive"] = stack.enter_context(zipfile.ZipFile(tmp_path / "zip", "a"))
        opened["memory"] = io.TextIOWrapper(io.BytesIO())
        shared = {name for name, file in opened.items() if shares_position(file)}
    assert shared == {"r+", "ab+", "temporary", "archive"} and not any(map(shares_position, opened.values()))
