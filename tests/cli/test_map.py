"""`map`, with and without a store."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import mpqueue
from tests.cli.shell import AMPLE, GATED
from tests.cli.test_arguments import HOSTILE, words
from tests.durable.servers import RedisServer
from tests.durable.support import on_each_store
from tests.jobs import eventually, notes
from tests.programs import is_gone


def status_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # A gated job starts one short `sleep` after another.
        return process.status()


@pytest.fixture
def scratch(mpq, tmp_path_factory):
    """The folder in which the command makes its temporary files."""
    folder = tmp_path_factory.mktemp("scratch")
    mpq.env["TMPDIR"] = str(folder)
    return folder


def test_each_argument_reaches_the_command_exactly_and_no_file_is_left(mpq, tmp_path, scratch):
    mpq.env["MPQUEUE_STORE"] = "unused.db"
    done = mpq("map", "-k", "printf", r"%s\0", ":::", *HOSTILE, *HOSTILE, "--help", stdin="not read")
    assert (words(done.stdout), done.stderr) == ([*HOSTILE, *HOSTILE, "--help"], "")
    assert os.listdir(tmp_path) == os.listdir(scratch) == []


def test_the_command_keeps_its_options_and_runs_in_the_callers_folder(mpq, tmp_path):
    script = 'echo "$0 $* $(pwd -P) $(cat) ${Q-none}"'
    done = mpq("map", "-j1", "sh", "-c", script, "-k", "--store", "--", "-j", stdin="a\n")
    assert done.stdout == f"-k --store -- -j a {tmp_path.resolve()}  none\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits descriptors")
def test_a_job_can_use_the_pipes_that_the_shell_opened(mpq):
    assert mpq.bash("mpqueue map -k cat ::: <(echo a) <(echo b)").stdout == "a\nb\n"


@pytest.mark.parametrize(
    ("options", "saved"),
    [((), "\ufeffa b\r\n\r\n \né\r\na b"), (("-0",), "a b\0é\0a b\0")],
    ids=["lines", "NUL"],
)
def test_stdin_gives_the_same_jobs_however_it_was_saved(mpq, options, saved):
    assert mpq("map", "-k", *options, "echo", "<{}>", stdin=saved).stdout == "<a b>\n<é>\n<a b>\n"


def test_several_lists_make_a_job_of_each_combination(mpq):
    lists = ":::", "d/a.c", "b.c", ":::", "1", "2"
    assert mpq("map", "-k", "echo", *lists).stdout == "d/a.c 1\nd/a.c 2\nb.c 1\nb.c 2\n"
    assert mpq("map", "-k", "echo", "{1/.}-{2}{3}", *lists).stdout == "a-1{3}\na-2{3}\nb-1{3}\nb-2{3}\n"


def test_jobs_and_workers_have_numbers(mpq):
    assert mpq("map", "-k", "-j1", "echo", "{#}.png", "{%}", stdin="a\n\na\n").stdout == "1.png 1\n2.png 1\n"
    assert (
        mpq("map", "--dry-run", "echo", "{#}{2}", ":::", "a", ":::", "x", "y").stdout == "echo 1x\necho 2y\n"
    )
    meet = "touch $0; until [ -e 1 -a -e 2 ]; do sleep 0.02; done"
    mpq("map", "-j2", "sh", "-c", meet, "{%}", ":::", "a", "b")


def test_a_stored_job_runs_again_if_its_number_has_changed(mpq):
    call = "map", "-k", "--store=jobs.db", "echo", "{#}{}", ":::"
    mpq(*call, "a", "c")
    assert mpq(*call, "a", "b", "c").stdout == "2b\n3c\n"


def test_the_parameters_of_a_shells_script_are_not_placeholders(mpq):
    assert mpq("map", "sh", "-c", 'echo "${1} ${#}"', "sh", ":::", "a").stdout == "a 1\n"


@pytest.mark.parametrize(
    "call", ["map touch {2.}.o ::: a", "map touch {=s/a/b/=} ::: a", "run touch {#}.o", "one touch {1/}.o"]
)
def test_a_placeholder_that_cannot_be_filled_is_refused(mpq, tmp_path, call):
    assert call.split()[2].removesuffix(".o") in mpq(*call.split(), code=2).stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="the first environment is read from /proc")
def test_a_job_keeps_the_c_locale(mpq):
    script = "unset LC_ALL LC_CTYPE; LANG=C mpqueue map sh -c 'echo ${LC_CTYPE-none}' ::: a"
    assert mpq.bash(script).stdout == "none\n"


def test_a_repeated_argument_is_found_by_its_number(mpq):
    mpq("map", "-j1", "--store=mpqueue.db", "sh", "-c", "[ ! -e seen ] && : > seen", ":::", "a", "a", code=1)
    assert "state:     done" in mpq("show", "a").stdout
    assert "state:     fail" in mpq("show", "a", "#2").stdout


def test_run_does_not_take_the_jobs_of_a_map(mpq, tmp_path):
    runner = mpq.start("map", "-j1", "--store=mpqueue.db", *GATED, ":::", "go", "go")
    eventually(lambda: notes(tmp_path / "started"))
    assert mpq("run", "--nowait", "echo", code=55).stdout == ""
    (tmp_path / "go").touch()
    assert (runner.wait(20), len(notes(tmp_path / "started"))) == (0, 2)


def test_a_file_that_changes_while_its_job_waits_to_print_is_done_again(mpq, tmp_path):
    (tmp_path / "file").touch()
    script = "case $0 in first) until [ -e go ]; do sleep 0.02; done;; last) : > reached;; esac; echo $0"
    call = "map", "-k", "-j2", "--store=jobs.db", "sh", "-c", script, ":::", "first", "file", "last"
    runner = mpq.start(*call)
    eventually((tmp_path / "reached").exists)
    (tmp_path / "file").write_text("edited")
    (tmp_path / "go").touch()
    assert runner.wait(20) == 0
    assert mpq(*call).stdout == "file\n"


@pytest.mark.parametrize("lists", [(), (":::",), (":::", "a", ":::")])
def test_no_argument_runs_nothing_and_says_so(mpq, lists):
    done = mpq("map", "echo", *lists, stdin="not read" if lists else "\n")
    assert (done.stdout, done.stderr) == ("", "mpqueue: there is no argument, so nothing ran\n")


def test_a_job_that_fails_is_named_and_the_others_run(mpq):
    jobs = "exit 3", "[ $Qn = 2 ]", "echo ok"
    done = mpq("map", "--retries=1", "--backoff=0", "sh", "-c", ":::", *jobs, code=1)
    assert done.stdout == "ok\n"
    assert "failed: 'exit 3': exit code 3" in done.stderr and "2 done, 1 failed" in done.stderr


def test_a_job_that_overruns_is_named_and_retried_and_the_next_runs(mpq):
    done = mpq(
        "map", "-j1", "--timeout=0.1", "--retries=1", "--backoff=0", "sleep", ":::", "60", "61", code=1
    )
    for line in (
        "will retry: 60: timed out",
        "failed: 60: timed out",
        "failed: 61: timed out",
        "0 done, 2 failed",
    ):
        assert line in done.stderr


def test_jobs_start_before_a_slow_pipe_ends_and_a_bad_line_loses_none_before_it(mpq):
    runner = mpq.start("map", "echo", stdin=subprocess.PIPE)
    for line in "ab":
        print(line, file=runner.stdin, flush=True)
        assert runner.stdout.readline() == f"{line}\n"
    out, err = runner.communicate("c\nd\0e\nf\n", timeout=20)
    assert (out, runner.returncode) == ("c\n", 2)
    assert "line 4 has a NUL byte" in err


def test_many_jobs_come_out_once_each_and_in_order(mpq):
    lines = "".join(f"{n}\n" for n in range(1200))
    assert mpq("map", "-k", "-j3", "echo", stdin=lines).stdout == lines


def test_an_endless_input_is_read_only_so_far_ahead(mpq, tmp_path):
    with open(tmp_path / "lines", "w+") as lines:
        lines.write("never\n" * 1_000_000)
        lines.seek(0)
        runner = mpq.start("map", "-j1", *GATED, stdin=lines)
        eventually(lambda: notes(tmp_path / "started"))
        runner.terminate()
        assert runner.wait(20) == 143
        assert os.lseek(lines.fileno(), 0, os.SEEK_CUR) < 500_000


def test_it_ends_quietly_when_its_reader_has_gone(mpq, scratch):
    done = mpq.bash('yes | mpqueue map echo | head -n 1; echo "${PIPESTATUS[1]}"')
    assert (done.stdout, done.stderr, os.listdir(scratch)) == ("y\n141\n", "", [])


def test_ctrl_c_ends_the_jobs_at_once(mpq, tmp_path, scratch):
    script = "trap '' TERM; sleep 600 & echo $! >> started; wait"
    runner = mpq.start("map", "-j1", "sh", "-c", script, stdin=subprocess.PIPE)
    print("a\nb", file=runner.stdin, flush=True)
    [pid] = eventually(lambda: notes(tmp_path / "started"))
    os.killpg(runner.pid, signal.SIGINT)
    assert (runner.wait(20), runner.stderr.read(), os.listdir(scratch)) == (130, "", [])
    assert notes(tmp_path / "started") == [pid]
    eventually(lambda: is_gone(pid))


def test_a_job_that_is_ended_can_clean_up_first(mpq):
    script = "[ -e cleaned ] && exit; trap ': > cleaned; exit' TERM; sleep 600 & wait"
    mpq("map", "--timeout=0.3", "--retries=20", "--backoff=0", "sh", "-c", script, ":::", "a")


@pytest.mark.skipif(sys.platform != "linux", reason="the job's state is read from /proc")
def test_ctrl_z_pauses_a_job_and_its_time_limit_and_keeps_the_store(mpq, tmp_path):
    with RedisServer(tmp_path) as server:  # A runner that is stopped within a write would hold up SQLite.
        call = "map", f"--store={server.url}", "--lease=0.5", f"--timeout={AMPLE}", *GATED, ":::", "go"
        # An orphaned group ignores SIGTSTP.
        runner = mpq.start(*call, start_new_session=False, preexec_fn=os.setpgrp)
        [pid] = eventually(lambda: notes(tmp_path / "started"))
        os.killpg(runner.pid, signal.SIGTSTP)
        job = psutil.Process(int(pid))
        # A shell that has just called `vfork` shows no stop itself.
        eventually(lambda: psutil.STATUS_STOPPED in map(status_of, (job, *job.children())))
        time.sleep(AMPLE)  # the time limit and the lease would end meanwhile
        assert "another runner" in mpq(*call, code=1).stderr
        (tmp_path / "go").touch()
        os.killpg(runner.pid, signal.SIGCONT)
        assert (*runner.communicate(timeout=20), runner.returncode) == ("", "", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="the job's state is read from /proc")
def test_a_pause_does_not_use_up_the_grace(mpq, tmp_path):
    runner = mpq.start("map", f"--grace={AMPLE}", "--store=mpqueue.db", *GATED, ":::", "go")
    [pid] = eventually(lambda: notes(tmp_path / "started"))
    runner.terminate()
    assert "waiting for 1 job" in runner.stderr.readline()
    runner.send_signal(signal.SIGSTOP)
    worker = psutil.Process(int(pid)).parent()
    eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    time.sleep(AMPLE)
    runner.send_signal(signal.SIGCONT)
    time.sleep(0.3)  # a runner that is overdue would end the job meanwhile
    (tmp_path / "go").touch()
    assert (runner.wait(20), mpq.listed()) == (143, ["done go"])


def test_a_start_does_not_import_psutil(mpq):
    mpq.env["PYTHONPROFILEIMPORTTIME"] = "1"
    assert ("psutil" in mpq("map", "true", ":::", "a").stderr) == (sys.platform != "linux")


def test_sigkill_leaves_no_file_and_no_process(mpq, tmp_path, scratch):
    runner = mpq.start("map", "-j2", *GATED, ":::", "never", "never")
    eventually(lambda: len(notes(tmp_path / "started")) == 2)
    family = psutil.Process(runner.pid).children(recursive=True)
    os.killpg(runner.pid, signal.SIGKILL)
    eventually(lambda: not os.listdir(scratch) and all(is_gone(each.pid) for each in family))


def test_a_dry_run_prints_the_commands_and_makes_no_store(mpq, tmp_path):
    done = mpq("map", "--dry-run", "--store", "new.db", "touch", "{.}.o", ":::", "a b.c", "\x1b", "a b.c")
    assert done.stdout == "touch 'a b.o'\ntouch $'\\x1b.o'\ntouch 'a b.o'\n"
    assert os.listdir(tmp_path) == []


@on_each_store
def test_a_store_makes_it_run_only_what_is_missing_or_failed(each_store, location, tmp_path):
    mpq, command = each_store, ("sh", "-c", 'echo "$0"; [ "$0" != b -o -e fixed ]', ":::")
    assert mpq("map", "-k", "--store", location, *command, *"aba", code=1).stdout == "a\nb\na\n"
    assert mpq.listed() == ["done a", "fail b", "done a #2"]
    (tmp_path / "fixed").touch()
    rehearsal = mpq("map", "--dry-run", "--store", location, *command, *"cabaa").stdout
    assert [line[-1] for line in rehearsal.splitlines()] == ["c", "b", "a"]
    done = mpq("--store", location, "map", "-k", *command, *"cabaa")
    assert (done.stdout, done.stderr) == ("c\nb\na\n", "mpqueue: skipped 2 jobs that the store has as done\n")
    assert mpq("show", "b").stdout.endswith("stdout:\nb\n")


def test_a_job_runs_again_if_its_command_folder_or_file_has_changed(mpq, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name in "ab":
        (tmp_path / name).write_text(name)
    edits = (
        "map",
        "-k",
        "--store",
        tmp_path / "jobs.db",
        "sh",
        "-c",
        'echo "$0" | tee -a "$0"',
        ":::",
        "a",
        "b",
    )
    assert mpq(*edits).stdout == "a\nb\n"
    (tmp_path / "b").write_text("another")
    done = mpq(*edits)
    assert done.stdout == "b\n" and "b was done with another command" in done.stderr
    for mpq.folder in tmp_path, tmp_path / "elsewhere":
        done = mpq("map", "--store", tmp_path / "jobs.db", "echo", ":::", "c")
        assert done.stdout == "c\n"
    done = mpq("map", "--store", tmp_path / "jobs.db", "echo", "other", ":::", "c")
    assert done.stdout == "other c\n" and "another command" in done.stderr


def test_it_runs_only_its_own_arguments_and_has_the_store_to_itself(each_store, location, tmp_path):
    mpq = each_store
    mpq.push("pushed", "held")
    mpq("hold", "held")
    runner = mpq.start("map", "-j1", "--store", location, *GATED, ":::", "running", "left", "named")
    eventually(lambda: notes(tmp_path / "started"))
    assert "another runner" in mpq("map", "--store", location, "echo", ":::", "x", code=1).stderr
    runner.kill()
    runner.wait()
    done = mpq("map", "--store", location, "echo", ":::", "named", "held")
    assert (done.stdout, done.stderr) == ("named\n", "mpqueue: skipped 1 job that the store has on hold\n")
    assert mpq.listed() == ["todo pushed", "hold held", "done named"]


def test_a_full_store_ends_it_with_an_error(mpq, tmp_path):
    with RedisServer(tmp_path, "--maxmemory", "1") as server:
        assert "is full" in mpq("map", "--store", server.url, "echo", ":::", "a", code=1).stderr


def test_it_does_not_replace_a_tasks_job(mpq, tmp_path):
    with mpqueue.JobQueue(tmp_path / "jobs.db") as jobs:
        job = jobs.options(id="a").push("resize")
        assert "task's job" in mpq("map", "--store", "jobs.db", "echo", ":::", "a", code=2).stderr
        assert (job.name, job.state) == ("resize", "todo")
