"""A program may run with stdin, stdout or stderr closed, as a daemon or a cron job does."""

import pytest

from tests.programs import forked_only, on_both_platforms

USE = """
        import ctypes

        def write_everywhere():
            print("out")
            print("err", file=sys.stderr)
            assert sys.stdin.read() == ""
            return [ctypes.CDLL(None).write(fd, bytes([255]) * 4096, 4096) for fd in closed]

        with Pool(1) as pool:
            assert pool.submit(write_everywhere).result(30) == [-1] * len(closed)
            assert [ctypes.CDLL(None).write(fd, bytes([255]) * 4096, 4096) for fd in closed] == [-1] * len(closed)
            assert sum(pool.map(abs, range(1000), progress=2 in closed)) == 499500
            assert type(pool.submit(os._exit, 1).exception(30)) is mpqueue.WorkerCrashed
            assert pool.submit(bytes, 5000).result(30) == bytes(5000)
"""


def closing(*fds):
    return ["sh", "-c", 'exec "$@" ' + " ".join(f"{fd}>&-" for fd in fds), "sh"]


@on_both_platforms
@pytest.mark.parametrize(
    ("closed", "output"), [([0], ("out\n", "err\n")), ([1], ("", "err\n")), ([0, 1, 2], ("", ""))]
)
def test_jobs_may_print_and_nothing_lands_in_the_pools_files(programs, closed, output):
    assert programs.run(f"\n        closed = {closed}" + USE, through=closing(*closed), noisy=True) == output


@on_both_platforms
def test_the_program_may_close_them_itself(programs):
    programs.run("\n        closed = [0, 1, 2]; os.closerange(0, 3)" + USE.replace("2 in closed", "False"))


@forked_only  # only a fork has the file
def test_a_file_that_took_the_number_of_stdin_is_not_taken_for_it(programs):
    source = """
        with open(__file__, "rb") as data, Pool(1) as pool:
            print(data.fileno(), pool.submit(lambda: data.read(6)).result(30).decode(), data.read(6).decode())
    """
    assert programs.run(source, through=closing(0)) == "0 import import\n"


@on_both_platforms
def test_the_program_may_close_them_before_the_pools_first_job(programs):
    source = """
        import ctypes
        with Pool(1) as pool:
            os.closerange(0, 3)
            assert pool.submit(print, "out").result(30) is None
            assert [ctypes.CDLL(None).write(fd, b"x", 1) for fd in range(3)] == [-1] * 3
    """
    programs.run(source)
