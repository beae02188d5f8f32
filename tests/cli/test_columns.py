"""`map` with columns, outputs, and the options that go with a nightly batch."""

import os
import shutil
import subprocess
import sys

import click
import pytest

from mpqueue._cli.arguments.placeholders import CommandTemplate
from tests.durable.support import on_each_store

ROWS = '<a b.jpg|1,5>\n<é.png|say "x">\n'


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ("--csv", 'src,the note\na b.jpg,"1,5"\né.png,"say ""x"""'),
        ("--csv", '\ufeff\r\n"src", the note ,,\r\n"a b.jpg","1,5",,\r\n,,,\r\né.png,"say ""x""",,\r\n'),
        ("--csv --colsep ;", 'sep=;\nsrc;the note\na b.jpg;1,5\né.png;"say ""x"""\n'),
        (r"--colsep \t", 'src\tthe note\r\na b.jpg\t1,5\r\n\r\né.png\tsay "x"\r\n'),
        ("--colsep ::", 'src::the note\na b.jpg::1,5\né.png::say "x"\n'),
    ],
)
def test_a_table_gives_the_same_jobs_however_it_was_saved(mpq, options, saved):
    call = "map", "-k", "--header", *options.split(), "echo", "<{src}|{the note}>"
    assert mpq(*call, stdin=saved).stdout == ROWS


def test_a_cell_may_have_lines_and_the_columns_follow_a_command_with_no_placeholder(mpq):
    assert (
        mpq("map", "-k", "--csv", "printf", "[%s]", stdin='"a\r\n\r\nb",\nc,d').stdout == "[a\n\nb][][c][d]"
    )


def test_a_carriage_return_and_an_empty_argument_reach_the_command(mpq):
    assert mpq("map", "printf", "[%s]", stdin="a\rb\r\n").stdout == "[a\rb]"
    assert mpq("map", "-k0", "printf", "[%s]", stdin="a\0\0b\0").stdout == "[a][][b]"


@pytest.mark.parametrize(
    ("call", "saved", "named", "printed"),
    [
        ("--csv echo", 'a,"b\nb"\n\nc\nd,e', "line 4 has 1 column, and the first row has 2", "a b\nb\n"),
        ("--csv echo", 'a,b\nc,"d\n', "line 2 has a cell whose double quotes", "a b\n"),
        ("--csv echo", "a, b\n", "--colsep ', '", ""),
        ("--csv echo", "a;b\n", "--colsep ';'", ""),
        ("--csv echo", "a,b\rc,d\r", "line 1 has a carriage return", ""),
        ("--csv echo {}", "a,b\n", "{1}", ""),
        ("--csv --header echo {scr}", "src,b\n", "the header has 'src', 'b'", ""),
        ("--csv --header touch out/{title}.png", "name,b\n", "the header has 'name', 'b'", ""),
        ("--csv --header echo {file.name}", "file name,b\n", "the header has 'file name'", ""),
        ("--csv --header echo {a}", "a,a\n", "either", ""),
        ("--csv --header --output {a} touch {out}", "a,out\n", "no column may be called out", ""),
        ("--output {}.o touch", "a", "must write to {out}", ""),
        ("echo {2}", "a,b", "--colsep", ""),
        ("--resume echo", "a", "--store", ""),
        ("--joblog log echo", "a", "--store", ""),
    ],
)
def test_what_cannot_be_a_job_is_named(mpq, call, saved, named, printed):
    done = mpq("map", *call.split(), stdin=saved, code=2)
    assert named in done.stderr and "--lease" not in done.stderr and done.stdout == printed


@pytest.mark.parametrize(
    "word", ["{3}", "{-3}", "out/{3}.png", "{1}_{3}.png", "a/b{3}", "--to={3}", "cp a b/{3}"]
)
def test_a_number_with_no_column_is_refused_as_a_word_or_in_a_path(word):
    with pytest.raises(click.UsageError, match="--colsep"):
        CommandTemplate(["x", word], 2)


@pytest.mark.parametrize(
    "word", ["a{3}", "s/a{3}/b/", "/a{3}/", "[0-9]{3}.txt", "{print}", "{print $1}", "x{b}"]
)
def test_other_braces_stay_text(word):
    assert CommandTemplate([word, "{-1/.}{a//}"], 2, ["a", "c"]).expand(["d/e", "f/g.h"], {}) == [word, "gd"]


def test_an_output_is_whole_or_absent(mpq, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/bad").write_text("old")
    script = 'case $0 in none) exit;; esac; echo $0 | tee "$1.log" > "$1"; [ $0 != bad ]'
    call = "map", "--output", "out/{/}", "sh", "-c", script, "{}", "{out}", ":::", "a", "x/a", "bad", "none"
    done = mpq(*call, code=1)
    assert "also that of an earlier item" in done.stderr and "wrote nothing" in done.stderr
    files = {each.name: each.read_text() for each in (tmp_path / "out").iterdir()}
    assert files == {"a": "a\n", "a.log": "a\n", "bad": "old"}
    assert (
        mpq("map", "--dry-run", "--output={}.o", "cc", "{}", "-o{out}", ":::", "a").stdout == "cc a -oa.o\n"
    )


@on_each_store
@pytest.mark.parametrize("words", ["cp -v {} {.}.out", "--output {.}.out cp -v {} {out}"])
def test_a_job_runs_again_if_its_output_is_gone_or_cut_short(mpq, location, tmp_path, words):
    def ran(*options):
        done = mpq("map", "-k", "--store", location, *options, *words.split(), ":::", "a.in", "b.in", "c.in")
        return "".join(line[1] for line in done.stdout.splitlines())

    for name in "abc":
        (tmp_path / f"{name}.in").write_text("whole")
    ran()
    (tmp_path / "a.out").unlink()
    os.truncate(tmp_path / "b.out", 1)
    assert [ran(), ran(), ran("--fresh")] == ["ab", "", "abc"]


def test_a_file_that_several_jobs_name_counts_unless_they_write_to_it(mpq, tmp_path):
    script = 'cat "$0"; [ $2 = a ] || echo >> "$1"'
    call = (
        "map",
        "--store",
        "db",
        "sh",
        "-c",
        script,
        "{1}.model",
        "{1}.log",
        "{2}",
        ":::",
        "m",
        ":::",
        "a",
        "b",
    )
    (tmp_path / "m.log").touch()
    for text in "1", "22":
        (tmp_path / "m.model").write_text(text)
        assert mpq(*call).stdout == text * 2
        (tmp_path / "m.log").write_text("edited")
        assert mpq(*call).stdout == ""


def test_an_output_that_a_later_run_has_replaced_is_made_again(mpq, tmp_path):
    (tmp_path / "a").touch()
    for quality in "80", "900", "80":
        mpq(
            "map",
            "--store",
            "db",
            "sh",
            "-c",
            'printf $0 > "$1"',
            "{2}",
            "{1}.out",
            ":::",
            "a",
            ":::",
            quality,
        )
        assert (tmp_path / "a.out").read_text() == quality


def test_halt_lets_running_jobs_end_and_starts_no_more(mpq, tmp_path):
    jobs = "until [ -e go ]; do sleep 0.02; done; echo slow", *["true"] * 30, "false", *["echo late"] * 30
    runner = mpq.start("map", "--halt", "-j2", "sh", "-c", ":::", *jobs)
    assert "failed: false" in runner.stderr.readline()
    (tmp_path / "go").touch()
    assert (runner.communicate(timeout=20)[0], runner.returncode) == ("slow\n", 1)


def test_a_tag_goes_before_each_line(mpq):
    done = mpq("map", "-k", "--tag", "sh", "-c", r"printf '1\n\n2'; echo 3 >&2", ":::", "a", "\x1b")
    assert done.stdout == "a\t1\na\t\na\t2\n\\x1b\t1\n\\x1b\t\n\\x1b\t2\n"
    assert done.stderr == "a\t3\n\\x1b\t3\n"


def test_it_works_on_a_read_only_root(mpq):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode
    ):
        pytest.skip("this user cannot make a mount namespace")
    script = """
        cd /; for folder in /tmp /var/tmp /; do mount --bind $folder $folder; mount -o remount,bind,ro $folder; done
        [ ! -w /tmp ] && env -u TMPDIR mpqueue map head -c 2000000 ::: /dev/zero | wc -c"""
    assert mpq._run(["unshare", "-m", "sh", "-ec", script], 0, "").stdout.strip() == "2000000"


@pytest.mark.parametrize("call", ["mpqueue.JobQueue()", "runpy.run_module('mpqueue')"])
def test_windows_gets_a_clear_error(call):
    pretend = "sys.platform = 'win32'; del os.fork, os.register_at_fork; sys.modules.update(fcntl=None, resource=None)"
    source = f"import click, os, runpy, sys; {pretend}; import mpqueue; {call}"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 1 and "which Windows does not have" in done.stderr.splitlines()[-1]
