"""Arguments are data, from `push` to `list`, `eval` and the command."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from mpqueue._cli.arguments.placeholders import CommandTemplate
from mpqueue._cli.quoting import quote
from tests.cli.shell import Shell
from tests.durable.servers import require
from tests.programs import EXHAUSTIVE

HOSTILE = ["", " ", "a b", "-n", "--", "it's", '"', "\\", "\n", "a\r\n", "$(touch x)", "`id`", "*", "~", "{}"]
HOSTILE += ["!!", "#", "a=b", "\x1b[31mf", "\x01\x7f", "\x9b", "\udcff\udcfea", "é\u202e", "$'\\n'", "\\'\t"]

WORDS = (
    st.sampled_from(HOSTILE)
    | st.binary().map(lambda raw: os.fsdecode(raw.replace(b"\0", b"")))
    | st.text(st.characters(codec="utf-8", exclude_characters="\0"))
    | st.lists(st.sampled_from(HOSTILE)).map("".join)
)
PRINT = r"printf '%s\0'"


def words(printed):
    return printed.split("\0")[:-1]


@given(st.lists(WORDS, min_size=1, max_size=6))
@settings(max_examples=300 if EXHAUSTIVE else 40)
def test_bash_reads_back_what_is_quoted(arguments):
    line = quote(arguments)
    assert not any(c < " " or "\x7f" <= c <= "\x9f" for c in line.encode().decode())
    printed = subprocess.check_output(["bash", "-c", 'eval "$1"', "-", f"{PRINT} {line}"])
    assert words(os.fsdecode(printed)) == arguments


@given(arguments=st.lists(WORDS, min_size=1, max_size=6))
@example(arguments=HOSTILE)
@settings(max_examples=6, phases=tuple(Phase) if EXHAUSTIVE else [Phase.explicit])
def test_arguments_survive_push_list_eval_and_run(arguments):
    with tempfile.TemporaryDirectory() as folder:
        mpq = Shell(Path(folder), spawn=None)
        mpq("push", "--", *arguments)
        script = (
            f'eval "set -- $(mpqueue list)"; {PRINT} "$@"; shift; mpqueue hold -- "$@"; mpqueue make -- "$@"'
        )
        assert words(mpq.bash(script).stdout) == ["todo", *arguments]
        assert words(mpq("one", "printf", r"%s\0").stdout) == arguments
        assert os.listdir(folder) == ["mpqueue.db"]


def test_a_nul_separated_list_reaches_the_command_exactly(each_store):
    each_store("push", "--from", "-", "-0", stdin="\0".join(HOSTILE))
    assert words(each_store("run", "-k", "--nowait", "printf", r"%s\0", "<{}>").stdout) == [
        f"<{word}>" for word in HOSTILE
    ]


@pytest.mark.parametrize(
    ("command", "arguments", "expected"),
    [
        ("cp -v", ["a", "b"], "cp -v a b"),
        ("mv {} {//}/{/.}.png", ["x/a.b.jpg"], "mv x/a.b.jpg x/a.b.png"),
        ("cc {} -o{.}", ["a.c"], "cc a.c -oa"),
        ("grep -E x{1}", ["a"], "grep -E x{1} a"),
        ("awk {print} {}", ["{.}\\1"], "awk {print} {.}\\1"),
    ],
)
def test_placeholders(command, arguments, expected):
    assert CommandTemplate(command.split()).expand(arguments, {}) == expected.split()


def test_placeholders_mean_what_they_mean_in_gnu_parallel(tmp_path):
    require("parallel")
    paths = ["a", "a.b.c", "d/a.b", "d.e/a", "/a.b", "/", ".rc", "d/.rc", "a.", "d/e/", "./a", "..", "d//a"]
    template = "<{}|{.}|{/}|{//}|{/.}>"
    command = ["parallel", "--will-cite", "-kq", "echo", template, ":::", *paths]
    theirs = subprocess.check_output(command, text=True, env=os.environ | {"HOME": str(tmp_path)})
    assert [CommandTemplate([template]).expand([path], {})[0] for path in paths] == theirs.splitlines()
