"""When large values are looked at, on a clock that the test moves."""

import pytest

from mpqueue._state.pacing import BUDGET, SHARE, Paced, Pacer

COST = 0.02


class Program:
    """Has two large values, each of which takes `COST` seconds to look at."""

    def __init__(self, looks=2):
        self.now, self.looks, self.edited, self.warnings = 0.0, 0, False, []
        self.pacer = Pacer(lambda subject, text: self.warnings.append(text), lambda: self.now)
        self.values = [Paced(self._look, label, COST, edited=False) for label in ("ONE", "OTHER")]
        for each in self.values:
            self.pacer.adopt(each)
        for _ in range(looks):
            self.submit()
        self.looks = 0

    def submit(self, after=1e-5):
        self.now += after
        return all(map(self.pacer.holds, self.values))

    def _look(self):
        self.now, self.looks = self.now + COST, self.looks + 1
        return not self.edited


@pytest.fixture
def program():
    return Program()


def test_a_burst_pays_for_one_look_at_each_end(program):
    program.pacer.note_wait()
    assert all(program.submit() for _ in range(1000)) and program.looks == 2
    program.pacer.note_wait()
    assert program.looks == 4 and not program.warnings


@pytest.mark.parametrize("between", ["wait", "pause", "map"])
def test_an_edit_between_jobs_is_found_in_time(program, between):
    program.submit()
    {"wait": program.pacer.note_wait, "map": program.pacer.force, "pause": int}[between]()
    program.edited = True
    assert not program.submit(COST if between == "pause" else 0) and not program.warnings


def test_an_edit_right_after_the_submit_that_started_the_pool_is_found_in_time():
    program = Program(looks=1)
    program.edited = True
    assert not program.submit() and not program.warnings


def test_an_edit_that_a_burst_passes_over_gets_a_warning_at_the_wait(program):
    program.edited = True
    assert program.submit()
    program.pacer.note_wait()
    assert [text.split()[0] for text in program.warnings] == ["ONE", "OTHER"] and not program.submit()


def test_a_server_spends_only_its_share_unless_the_value_has_changed_before(program):
    def serve(jobs):
        for _ in range(jobs):
            program.submit(0.001)
            program.pacer.note_wait()

    serve(100_000)
    assert program.looks * COST == pytest.approx(BUDGET + SHARE * program.now, rel=0.05)
    program.looks, program.values[0].edited = 0, True
    serve(100)
    assert program.looks >= 100
