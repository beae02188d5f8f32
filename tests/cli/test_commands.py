"""The commands that need no runner."""

import json
import os
import subprocess
import sys

import click
import pytest

import mpqueue
from mpqueue._cli import cli
from tests.durable.servers import reserved_port
from tests.jobs import eventually
from tests.programs import EXHAUSTIVE


def test_push_hold_make_and_kick(each_store):
    mpq = each_store
    mpq("push", "--queue", "low", "--data", "x y", "a", "--data", "--", "b c")
    mpq("push", "--", "-n")
    assert "already, as todo" in mpq("push", "--", "-n", code=1).stderr
    assert mpq.listed() == ["todo a --data -- 'b c'", "todo -n"]
    assert [(job["queue"], job["data"]) for job in mpq.jobs()] == [("low", "x y"), ("default", None)]

    for cause in ("first\n", "second \x1b[31m\n"):
        mpq("hold", "--", "-n", stdin=cause)
    assert "cause:     second \\x1b[31m\n" in mpq("show", "--", "-n").stdout
    assert json.loads(mpq("stats", "--json").stdout) == {
        "todo": 1,
        "running": 0,
        "done": 0,
        "retry": 0,
        "fail": 0,
        "hold": 1,
        "queues": {"default": 0, "low": 1},
    }
    assert "state hold" in mpq("kick", "--", "-n", code=1).stderr
    mpq("make", "--", "-n")
    mpq("make", "--", "-n", code=1)
    mpq("kick", "a", "--data", "--", "b c")
    assert mpq.listed("todo") == ["todo -n"]


def test_rm_takes_the_jobs_whose_note_fits(each_store):
    mpq = each_store
    mpq.push("a", "b", "c", "d")
    for job, cause in [("a", "disk full"), ("b", "disk slow"), ("c", "owner")]:
        mpq("hold", job, stdin=cause)
    mpq("rm", "hold", "disk", code=1)
    mpq("rm", "todo", "*", "a", code=1)
    mpq("rm", "hold", "*", "c")
    assert "removed 2 jobs" in mpq("rm", "hold", "disk*").stderr
    assert mpq.listed() == ["todo d"]


def test_values(each_store):
    mpq = each_store
    mpq("set", "lock", "two", "-words\udcff")
    mpq("set", "lock", "other", code=1)
    assert mpq("get", "missing", "lock").stdout == "two -words\udcff\n"
    mpq("upd", "lock", "new", stdin="two", code=1)
    mpq("upd", "missing", "new", code=1)
    mpq.bash("mpqueue get lock | mpqueue upd lock ''")
    mpq("del", "lock", "wrong", code=1)
    mpq("del", "lock", "")
    assert mpq("get", "lock", code=1).stdout == ""


def test_upd_is_atomic_under_contention(each_store):
    each_store("set", "n", "0")
    add = 'until n=$(mpqueue get n); echo "$n" | mpqueue upd n $((n + 1)); do :; done'
    each_store.bash(f"for i in 1 2 3; do ({add}) & done; wait")
    assert each_store("get", "n").stdout == "3\n"


def test_a_lock_turns_other_commands_away(each_store):
    mpq = each_store
    mpq("lock", "the backup")
    for call in (["push", "a"], ["list"], ["run", "true"], ["lock", "other"]):
        assert "the backup" in mpq(*call, code=69).stderr
    mpq("unlock", "other", code=1)
    mpq("unlock", "the backup")
    mpq("unlock", "the backup", code=1)
    assert mpq.listed() == []


def test_the_store_is_the_option_then_the_variable_then_the_default(mpq, tmp_path):
    mpq("init")
    mpq.env["MPQUEUE_STORE"] = "variable.db"
    mpq("push", "a")
    mpq("--store", "option.db", "push", "a")
    assert sorted(os.listdir(tmp_path)) == ["mpqueue.db", "option.db", "variable.db"]


def test_a_tasks_job_is_reached_by_its_id(mpq, tmp_path):
    with mpqueue.JobQueue(tmp_path / "mpqueue.db") as jobs:
        job = jobs.options(id="my photo").push("resize", "a", size=3)
        assert mpq.listed() == ["todo 'my photo' # resize('a', size=3)"]
        assert 'kwargs:    {"size": 3}' in mpq("show", "my photo").stdout
        mpq("hold", "my photo", stdin="why")
        assert (job.state, job.error) == ("hold", "why")


def test_a_tasks_call_is_shown_as_text_that_eval_ignores(mpq, tmp_path):
    with mpqueue.JobQueue(tmp_path / "mpqueue.db") as jobs:
        jobs.options(id="x").push("a\nb", "\x1b[2J\n$(touch run)", "long" * 1000, **{"\ntouch run": 1})
    [line] = mpq.listed()
    assert line.startswith("todo x # a\\nb('\\x1b[2J\\n$(touch run)', 'long") and len(line) < 250
    assert mpq.bash('eval "set -- $(mpqueue list)"; echo "$@"; ls').stdout == "todo x\nmpqueue.db\n"


def test_push_each_makes_a_job_of_each_argument(mpq):
    mpq("push", "b c")
    assert "pushed 2 jobs, skipped 1 duplicate" in mpq("push", "--each", "a", "b c", "-n").stderr
    assert "pushed 0 jobs" in mpq("push", "--each").stderr  # as from a glob that fits nothing
    assert mpq.listed() == ["todo 'b c'", "todo a", "todo -n"]


@pytest.mark.parametrize(
    "saved",
    [
        "a b\né\n",
        "a b\r\né\r\n",
        "\ufeffa b\né",
        "\n\na b\n \t\n\r\né\n\n",
        "a b\né\na b\n",
    ],
)
def test_a_list_gives_the_same_jobs_however_it_was_saved(mpq, tmp_path, saved):
    (tmp_path / "list").write_bytes(saved.encode())
    assert "pushed 2 jobs" in mpq("push", "--from", "list").stderr
    assert [job["args"] for job in mpq.jobs()] == [["a b"], ["é"]]


def test_a_list_works_in_an_ascii_locale(mpq):
    mpq("push", "ü")
    mpq.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    mpq("push", "--from", "-", stdin="é")
    assert mpq("list").stdout.splitlines() == ["todo '\\xfc'", "todo $'\\xc3\\xa9'"]


def test_a_long_list_arrives_whole_and_duplicates_are_counted(each_store):
    names = [f"é{n}" for n in range(30_000)]
    each_store("push", "é7")
    done = each_store("push", "--from", "-", stdin="\r\n".join(names))
    assert (done.stdout, done.stderr) == ("", "mpqueue: pushed 29,999 jobs, skipped 1 duplicate\n")
    assert each_store.listed() == [f"todo '{name}'" for name in ["é7", *names[:7], *names[8:]]]
    quiet = each_store.bash("mpqueue list | head -n 1; mpqueue --quiet push --from /dev/null")
    assert (quiet.stdout, quiet.stderr) == ("todo 'é7'\n", "")


def test_lines_from_an_open_pipe_are_pushed_as_they_come(mpq):
    mpq("init")
    pusher = mpq.start("push", "--from", "-", stdin=subprocess.PIPE)
    print("a", file=pusher.stdin, flush=True)
    eventually(lambda: mpq.listed() == ["todo a"])


@pytest.mark.parametrize(
    ("call", "code", "named"),
    [
        ("pusj a", 2, "pusj"),
        ("push", 2, "arguments or --from"),
        ("push -x", 2, "-x"),
        ("push -0 a", 2, "--from"),
        ("push --queue= a", 2, "--queue"),
        ("push --from missing", 2, "missing"),
        ("push --from nul", 2, "line 50001 has a NUL byte: add -0"),
        ("push --from long", 2, "line 2 is longer"),
        ("push --from /dev/zero", 2, "NUL"),
        ("list failed", 2, "failed"),
        ("rm", 2, "STATE"),
        ("retry --all a", 2, "--all"),
        ("run", 2, "CMD"),
        ("run -j 0 true", 2, "-j"),
        ("run --timeout nan true", 2, "--timeout"),
        ("run --queue a=0 true", 2, "a=0"),
        ("run no-such-command", 2, "no-such-command"),
        ("one ./long", 2, "not executable"),
        ("map", 2, "CMD"),
        ("map ::: a", 2, "a command must come before"),
        ("map no-such-command ::: a", 2, "no-such-command"),
        ("map --store new.db no-such-command ::: a", 2, "no-such-command"),
        ("map echo {} ::: a ::: b", 2, "{1}"),
        ("map echo :::: long", 2, "no ::::"),
        ("map -0 echo ::: a", 2, "-0"),
        ("push --each --from long", 2, "--each"),
        ("work --max-memory lots tasks:jobs", 2, "500M"),
        ("work --initarg a tasks:jobs", 2, "--initializer"),
        ("work tasks", 2, "MODULE:QUEUE"),
        ("work nowhere:jobs", 2, "nowhere"),
        ("work os:path", 2, "must be a JobQueue"),
        ("--store ftp://host list", 2, "ftp://"),
        ("--store :memory: push a", 2, "would end with this command"),
        ("push --store jobs.db a", 2, "--store goes before the command"),
        ("--store long push a", 1, "not an mpqueue store"),
        ("--store nowhere/jobs.db push a", 1, "no folder"),
        *((call, 1, "no store") for call in ("list", "show a", "stats", "top", "get a", "kick a")),
    ][:: 1 if EXHAUSTIVE else 2],
)
def test_a_mistake_gets_one_line_and_changes_nothing(mpq, tmp_path, call, code, named):
    (tmp_path / "nul").write_text("line\n" * 50_000 + "a\0b")
    (tmp_path / "long").write_text("a\n" + "é" * 65_536 + "\n")
    done = mpq(*call.split(), code=code)
    [line] = done.stderr.splitlines()
    assert named in line
    assert (done.stdout, sorted(os.listdir(tmp_path))) == ("", ["long", "nul"])


def test_closed_streams_count_as_empty(mpq):
    mpq.bash("mpqueue push a >&-; mpqueue hold a <&-; mpqueue make a; mpqueue one echo <&- >&- 2>&-")
    assert mpq.listed() == ["done a"]


def test_a_missing_job_exits_1(mpq):
    mpq("init")
    for call in ("show", "retry", "kick", "hold", "make", "rm todo *"):
        assert "no job $'a\\n'" in mpq(*call.split(), "a\n", code=1).stderr
    mpq("retry", code=1)


def test_an_unreachable_server_is_named_without_its_password(mpq):
    for call in ("push a", "run true"):
        with reserved_port() as port:
            url = f"redis://:secret@127.0.0.1:{port}/0"
            [line] = mpq("--store", url, *call.split(), code=1).stderr.splitlines()
        assert "127.0.0.1" in line and "secret" not in line


def test_help_lists_every_command_and_each_has_an_example(mpq):
    listing, context = mpq().stdout, click.Context(cli)
    assert listing == mpq("help").stdout
    assert listing.index("mpqueue map") < listing.index("mpqueue push")
    assert mpq("help", "run").stdout == mpq("run", "--help").stdout
    for name in cli.list_commands(context):
        assert f"\n  {name} " in listing
        assert f"mpqueue {name}" in cli.get_command(context, name).get_help(context).partition("Example")[2]


def test_completion_offers_commands_and_states(mpq):
    script = """
        eval "$(_MPQUEUE_COMPLETE=bash_source mpqueue)"
        offer() { COMP_WORDS=(mpqueue "$@") COMP_CWORD=$# COMPREPLY=(); _mpqueue_completion mpqueue; }
        offer re; echo "${COMPREPLY[@]}"
        offer list f; echo "${COMPREPLY[@]}"
        offer run --no; echo "${COMPREPLY[@]}"
    """
    assert mpq.bash(script).stdout == "retry\nfail\n--nowait\n"


def test_push_loads_nothing_that_is_slow_to_import(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "mpqueue", "push", "a"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "sqlite3" in loaded
    assert not loaded & {"mpqueue.errors", "rich", "yaml", "redis", "psutil", "cloudpickle"}
