import json
import math
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from rich.console import Console

from mpqueue._cli.bench import bench as bench_command
from mpqueue._cli.bench import workloads
from mpqueue._cli.bench.chart import chart
from mpqueue._cli.bench.comparison import Comparison, compare
from mpqueue._cli.bench.report import figure, table
from mpqueue._cli.bench.rows import ALL_ROWS
from mpqueue._cli.bench.subjects import SUBJECTS, Mpqueue, StandardExecutor, StandardPool, Subject
from mpqueue._cli.bench.timing import QUICK, Sample, WrongResult
from tests.programs import EXHAUSTIVE

ROW = {row.name: row for row in ALL_ROWS}


def bench(*arguments, cwd=None):
    command = [sys.executable, "-m", "mpqueue", "bench", "--quick", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=500)


def measured(row, **values):
    return Comparison(ROW[row], {name: [Sample(value, 1)] for name, value in values.items()})


@pytest.mark.parametrize("name", ROW if EXHAUSTIVE else ["array-1k", "map", "vectors"])
def test_mpqueue_is_measured_in_every_row(name):
    done = bench("--json", "--subjects", "mpqueue", "--only", name)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert row["name"] == name and row["values"]["mpqueue"] > 0


def test_every_row_is_chosen_unless_some_are_named():
    assert bench_command.make_context("bench", []).params["rows"] == list(ALL_ROWS)


def test_every_installed_peer_is_measured_and_the_best_gives_the_ratio():
    (submit,) = json.loads(bench("--json", "--only", "submit").stdout)["rows"]
    installed = {subject.name for subject in SUBJECTS if subject.installed()}
    assert {"mpqueue", "ProcessPoolExecutor", "multiprocessing.Pool"} <= set(submit["values"]) <= installed
    assert not submit["errors"]
    own = submit["values"].pop("mpqueue")
    assert submit["ratio"] == own / max(submit["values"].values())


def test_it_prints_a_table_and_on_request_bars_and_a_chart(tmp_path):
    row = ROW["round-trip"]
    done = bench(
        "--only",
        row.name,
        "--subjects",
        "mpqueue,ProcessPoolExecutor",
        "--bars",
        "--chart",
        "chart.svg",
        cwd=tmp_path,
    )
    assert "█" in done.stdout
    assert re.search(rf"{row.title} +µs +\S+ +\S+ +\S+x ProcessPoolExecutor", done.stdout)
    assert row.title in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_real_jobs_come_first_and_their_gain_is_explained():
    done = bench("--only", "map,pillow-2", "--subjects", "mpqueue,multiprocessing.Pool")
    assert re.search(r"(?s)Pillow: 2 MP +photos/s .*map: integers.*MALLOC_MMAP_THRESHOLD_=", done.stdout)


def glibcs_variables(subject, effort):
    return Sample(sum(name.startswith("MALLOC_") for name in os.environ), 1, 100 + 20 * (subject is Mpqueue))


def test_only_the_peer_is_tuned_and_peak_memory_is_compared():
    comparison = compare(ROW["tuned"]._replace(workload=glibcs_variables), QUICK, [Mpqueue, StandardPool])
    assert comparison.values == {"mpqueue": 0, "multiprocessing.Pool": 2}
    assert comparison.memory_ratio == 1.2


def test_the_table_gives_each_row_one_line_of_a_narrow_terminal():
    comparisons = [measured(name, mpqueue=1e6, **{"multiprocessing.Pool": 3e6}) for name in ROW]
    console = Console(width=80)
    assert len(console.render_lines(table(comparisons))) == 1 + len(ALL_ROWS)


@pytest.mark.parametrize("option", ["--only", "--subjects", "--chart"])
def test_a_wrong_option_is_named_before_anything_is_measured(option):
    done = bench(option, "no/such")
    assert (done.returncode, done.stdout) == (2, "")
    assert option in done.stderr


@pytest.mark.parametrize(
    ("comparison", "ratio"),
    [
        (measured("submit", mpqueue=70, loky=5, pebble=10), 7),
        (measured("round-trip", mpqueue=10, loky=400, pebble=100), 10),
        (measured("map", mpqueue=1), None),
        (measured("map", mpqueue=math.nan, loky=100), None),
    ],
)
def test_a_ratio_above_one_means_ahead(comparison, ratio):
    assert comparison.ratio == ratio


def test_the_charts_bars_are_to_scale():
    svg = chart([measured("submit", mpqueue=4, loky=1), measured("script", mpqueue=2, loky=1)])
    _, ahead, behind = ElementTree.fromstring(svg).findall("{*}rect")
    assert float(ahead.get("width")) == pytest.approx(2 * float(behind.get("width")), abs=0.2)
    assert float(behind.get("x")) + float(behind.get("width")) == pytest.approx(
        float(ahead.get("x")), abs=0.2
    )


def test_figures_have_three_digits():
    assert list(map(figure, [0.6712, 1.9, 158.4, 999.7, 7_600_000])) == [
        "0.671",
        "1.90",
        "158",
        "1.00k",
        "7.60M",
    ]


class Muddler(Subject):
    """Hands the items back in reverse, without running the job."""

    def __init__(self, workers):
        self.pool = memoryview(b"")

    def stream(self, job, items, chunksize=None):
        return list(items)[::-1]

    submit_all = call_each = stream


@pytest.mark.parametrize(
    "row", ["submit", "array-1k", "paths", "vectors", "views", "images", "frames", "pillow-2"]
)
def test_a_wrong_result_is_caught(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WrongResult):
        ROW[row].workload(Muddler, QUICK)


def test_a_subject_that_fails_gets_its_error_and_no_figure():
    row = ROW["submit"]._replace(workload=workloads.shared_frames)
    comparison = compare(row, QUICK, [Mpqueue, StandardExecutor])
    assert list(comparison.values) == ["mpqueue"]
    assert comparison.errors["ProcessPoolExecutor"].endswith("NotImplementedError")
