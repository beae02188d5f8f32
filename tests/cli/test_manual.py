"""Runs the shell examples of docs/shell.md."""

import re
from pathlib import Path

import pytest

BLOCKS = re.findall(
    r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/shell.md").read_text("utf-8"), re.S
)

# What each example should have left, as a command that prints it and its output.
OUTCOMES = [
    ("cat photos/*.small.jpg; ls -A | grep -c db || :", "photos/a b.jpg -resize 50%\n0\n"),
    (
        "",
        "convert 'photos/a b.jpg' -resize 50% 'a b-50%.png'\nconvert 'photos/a b.jpg' -resize 25% 'a b-25%.png'\n",
    ),
    ("cat 'a b.png'", "photos/a b.jpg -resize 25%\n"),
    ("cat small/*; ls -A small", "photos/a b.jpg -resize 50%\na b.jpg\n"),
    ("cat 'notes; v2.txt.words'", "3\n"),
    (
        "cat 'photos/a b.png'; mpqueue --store photos.db list",
        "photos/a b.jpg -resize 50%\ndone 'photos/a b.jpg'\n",
    ),
    ("cat photos/*.small.jpg; mpqueue list", "photos/a b.jpg -resize 50%\ndone 'photos/a b.jpg'\n"),
    ("mpqueue list; echo nothing", "nothing\n"),
    ("", "1\n"),
    ("complete -p mpqueue | grep -c _mpqueue_completion", "1\n"),
]


@pytest.mark.parametrize(
    ("block", "outcome"), list(zip(BLOCKS, OUTCOMES, strict=True)), ids=range(len(BLOCKS))
)
def test_an_example_does_what_it_says(mpq, tmp_path, block, outcome):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a b.jpg").touch()
    (tmp_path / "notes; v2.txt").write_text("one two three")
    (tmp_path / "convert").write_text('#!/bin/sh\necho "$1 $2 $3" > "$4"\n')  # stands in for ImageMagick
    (tmp_path / "convert").chmod(0o755)
    mpq.env["PATH"] = f"{tmp_path}:{mpq.env['PATH']}"
    look, expected = outcome
    assert mpq.bash(block + look).stdout == expected
