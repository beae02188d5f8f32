"""When large values are looked at, on a clock that the test moves."""

import pytest

from mpqueue._state.following.pacing import PAUSE, Paced, Pacer

COST = 0.2


class Program:
    """Has two large values, each of which takes `COST` seconds to look at."""

    def __init__(self, looks=2):
        self.now, self.looks, self.edited, self.warnings = 0.0, 0, False, {}
        self.pacer = Pacer(self.warnings.__setitem__, lambda: self.now)
        self.values = [Paced(self.pacer, self._look, object, label, COST) for label in ("ONE", "OTHER")]
        for _ in range(looks):
            self.submit()
        self.looks = 0

    def submit(self, after=1e-5):
        self.now += after
        return all(each.holds(None) for each in self.values)

    def _look(self, _):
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
    program.pacer.epoch += between == "map"
    if between == "wait":
        program.pacer.note_wait()
    program.edited = True
    assert not program.submit(2 * PAUSE if between == "pause" else 0) and not program.warnings


def test_an_edit_among_the_first_submits_is_found_in_time():
    program = Program(looks=1)
    program.edited = True
    assert not program.submit() and not program.warnings


def test_an_edit_that_a_burst_passes_over_gets_a_warning_at_the_wait(program):
    program.edited = True
    assert program.submit()
    program.pacer.note_wait()
    assert [text.split()[0] for text in program.warnings.values()] == [
        "ONE",
        "OTHER",
    ] and not program.submit()


@pytest.mark.parametrize(("idle", "is_told"), [(0.001, True), (1, False)])
def test_a_server_pays_for_every_look_and_is_told_if_that_is_most_of_its_time(program, idle, is_told):
    for _ in range(100):
        program.submit(idle)
        program.pacer.note_wait()
    assert program.looks == 200
    assert ["ONE" in text and "follow=False" in text for text in program.warnings.values()] == [
        True
    ] * is_told


def test_a_warning_names_the_costliest_variable_once_following_takes_two_seconds_and_half_of_the_time():
    now, warnings = 0.0, {}
    pacer = Pacer(warnings.__setitem__, lambda: now)
    pacer.charge("the global 'SMALL'", 1.9)
    now = 10.0
    pacer.charge("the global 'LARGE'", 3.0)
    assert not warnings
    pacer.charge("the global 'SMALL'", 0.2)
    assert (
        "5.1 s" in warnings["cost"] and "'LARGE'" in warnings["cost"] and "follow=False" in warnings["cost"]
    )
