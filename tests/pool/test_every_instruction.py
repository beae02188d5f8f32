"""Each fault at each stage. A worker is killed, and the caller interrupted, at one bytecode after another."""

import ast
import concurrent.futures as cf
import dis
import functools
import gc
import itertools
import re
import sys
import time
import traceback
import types
from pathlib import Path

import pytest

import mpqueue
from mpqueue import _compiled
from mpqueue._engine.maps.batcher import Batcher
from mpqueue._engine.maps.map import Map
from tests import jobs
from tests.jobs import eventually
from tests.programs import EXHAUSTIVE
from tests.tripwire import Tripwire, die_after, disarm


@pytest.fixture(params=["mutex", "filelock"] if EXHAUSTIVE else ["mutex"])
def stride(request, monkeypatch):
    """Sets the kind of lock, and gives the bytecodes from one fault to the next. Only the lock's own code differs."""
    if _compiled.IN_USE:
        pytest.skip("compiled code has no bytecodes; set MPQUEUE_COMPILED=0")
    monkeypatch.setattr("mpqueue._channel.lock.ROBUST", request.param == "mutex")
    return {"mutex": 1, "filelock": 7}[request.param] if EXHAUSTIVE else 23


def noted(path, item, size):
    return jobs.note(path, item), b"x" * size


@pytest.mark.parametrize(("kind", "factor"), [("small", 1), ("large", 3), ("error", 5), ("policies", 5)])
def test_a_kill_at_any_point_of_claim_load_run_and_publish_costs_one_job_at_most(
    stride, tmp_path, kind, factor
):
    where, events = str(tmp_path / "where"), []
    padding = {"large": "x" * 9000, "error": None}.get(kind, "")

    with mpqueue.Pool(1, on_event=events.append if kind == "policies" else None) as pool:
        for kills, steps in enumerate(itertools.count(0, stride * factor), 1):
            gate, ran = jobs.Gate(tmp_path / str(steps)), str(tmp_path / f"{steps}.ran")
            pool.submit(gate)
            futures = [
                pool.submit(die_after, steps, where),
                pool.submit(jobs.note_and_echo, ran, padding),
                pool.submit(disarm),
            ]
            gate.open()
            errors = [future.exception(20) for future in futures]
            assert pool.submit(abs, -1).result(20) == 1
            if len(jobs.notes(where)) < kills:
                break
            assert sum(isinstance(error, mpqueue.WorkerCrashed) for error in errors) <= 1
            if isinstance(errors[1], mpqueue.WorkerCrashed):
                assert len(jobs.notes(ran)) <= 1
            else:
                assert jobs.notes(ran) == ["ran"]
                assert isinstance(errors[1], TypeError) if kind == "error" else futures[1].result() == padding
    reached = set(jobs.notes(where))
    assert kills * stride > 50 and ({"exchange", "run", "serve"} <= reached if stride == 1 else reached)


def test_a_kill_at_any_point_of_a_batch_costs_one_item_at_most(stride, tmp_path):
    where = str(tmp_path / "where")

    def job(ran, steps, start, item):
        jobs.note(ran, item)
        if item == 30:
            die_after(steps, where, start)
        return disarm() if item == 59 and not start else [item] * (item % 2 * 3000)

    # Where batches end depends on the clock, so the last points are counted from the report itself.
    points = itertools.chain(range(0, 600, 2 * stride), range(600, 9000, 67 * min(stride, 5)))
    points = [(steps, None) for steps in points] + [(steps, "exchange") for steps in range(0, 200, 40)]
    with mpqueue.Pool(1) as pool:
        for kills, (steps, start) in enumerate(points, 1):
            ran = str(tmp_path / f"{kills}.ran")
            results = list(
                pool.map(functools.partial(job, ran, steps, start), range(60), errors="return", timeout=20)
            )
            pool.submit(disarm).exception(20)
            failed = {each.index for each in results if isinstance(each, mpqueue.Failure)}
            assert len(failed) <= 1 and len(jobs.notes(where)) <= kills
            assert all(n in failed or results[n] == [n] * (n % 2 * 3000) for n in range(59))
            started = list(map(int, jobs.notes(ran)))
            assert len(started) == len(set(started)) and set(started) | failed == set(range(60))
    assert {"_run_batch", "exchange", *["store"] * (stride == 1)} <= set(jobs.notes(where))


def test_a_kill_on_the_way_to_sleep_or_back_loses_no_wake_up(stride, tmp_path):
    where = str(tmp_path / "where")
    with mpqueue.Pool(2) as pool:
        # How long a worker spins depends on the clock, so the first points are counted from its sleep.
        points = [(steps, "sleep") for steps in range(0, 100, max(5, stride))]
        for steps, start in points + [(steps, None) for steps in range(150, 700, max(5, stride))]:
            pool.submit(die_after, steps, where, start).exception(20)
            eventually(lambda: "sleep" in jobs.notes(where))
            time.sleep(0.002)
            gate = jobs.Gate(tmp_path / str(steps))
            futures = [pool.submit(lambda gate: disarm() or gate(), gate) for _ in range(3)]
            gate.await_jobs(2)
            gate.open()
            assert sum(future.exception(20) is not None for future in futures) <= 1


class CtrlC(Tripwire):
    """Raises where CPython can: not between a `with` block's lock and its body, which it never separates."""

    def __init__(self, steps):
        super().__init__(steps, lambda _: jobs.fail(KeyboardInterrupt()))

    def __enter__(self):
        gc.disable()  # or an earlier test's pool might be finalised in here
        return super().__enter__()

    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)
        gc.enable()

    def may_trip(self, frame):
        names = {frame.f_code.co_name, frame.f_back.f_code.co_name}
        callers = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
        finalising = "_blocking" in names or "__del__" in callers  # where errors are ignored
        entering = frame.f_code.co_name == "_enter"  # a `with` block's lock again, from Python 3.14
        return not (finalising or entering) and frame.f_lasti not in around_with_blocks(frame.f_code)


@functools.cache
def around_with_blocks(code):
    steps = list(dis.get_instructions(code))
    lines = [None]
    for step in steps:
        position = getattr(step, "positions", None)
        lines.append(position.lineno if position else step.starts_line or lines[-1])
    openers = ("BEFORE_WITH", "SETUP_WITH", "LOAD_SPECIAL")
    with_lines = {line for step, line in zip(steps, lines[1:], strict=True) if step.opname in openers}
    unguarded = ("NOP", "NOT_TAKEN", "POP_BLOCK", "SWAP", "ROT_TWO")
    return {
        s.offset
        for s, line in zip(steps, lines[1:], strict=True)
        if line in with_lines or s.opname in unguarded
    }


def interrupt_everywhere(step, stride):
    """Yields after each run of `step` that Ctrl-C has cut short, `stride` bytecodes later each time."""
    for steps in itertools.count(0, stride):
        try:
            with CtrlC(steps) as wire:
                step()
        except KeyboardInterrupt:
            yield wire.tripped
        else:
            assert not wire.tripped, "the interrupt was swallowed"
            assert steps > 50
            return


@pytest.mark.parametrize("kind", ["small", "large", "id", "backlog", "policies"])
def test_ctrl_c_at_any_point_of_submit_leaves_a_working_pool(stride, tmp_path, gate, kind):
    ran, numbers = str(tmp_path / "ran"), itertools.count()
    settings = (
        {"on_event": lambda event: None, "breaker": mpqueue.CircuitBreaker()} if kind == "policies" else {}
    )
    with mpqueue.Pool(1, slots=1 if kind == "backlog" else 64, **settings) as pool:
        view = pool.options(id="same") if kind == "id" else pool
        padding = "x" * 9000 * (kind == "large")
        if kind == "backlog":
            gate.block(pool, 1)
        kept = [view.submit(noted, ran, "first", 0)]

        def submit():
            kept.append(view.submit(noted, ran, f"{next(numbers)} {padding}", 0))

        if kind == "id":
            pool.drain(20)
        for _ in interrupt_everywhere(submit, stride):
            kept.append(pool.submit(noted, ran, f"{next(numbers)}", 0))
            if kind != "backlog":
                pool.drain(20)
        gate.open()
        pool.drain(20)
        assert {future.result(0)[0] for future in kept} <= set(lines := jobs.notes(ran))
        assert len(lines) == len(set(lines))


@pytest.mark.parametrize("size", [0, 9000])
def test_ctrl_c_at_any_point_of_harvesting_loses_no_result(stride, size):
    with mpqueue.Pool(1) as pool, pytest.MonkeyPatch.context() as patch:
        ring = pool._engine._ring
        patch.setattr(pool._engine.channel, "collect", tuple)  # or the scheduler would get there first
        patch.setattr("mpqueue._engine.engine._POLL_EVERY", 10**9)  # or `submit` would

        def finished_but_not_harvested():
            assert not pool.stats().running and not pool._engine.channel.jobs
            futures[:] = [pool.submit(jobs.echo, "x" * size or n) for n in range(2)]
            eventually(lambda: not ring.waiting() and not ring.rows[0].ticket)

        futures = []
        finished_but_not_harvested()
        stages = set()
        for stage in interrupt_everywhere(lambda: futures[1].result(), stride):
            stages.add(stage)
            assert [future.result(20) for future in futures] == ["x" * size or n for n in range(2)]
            finished_but_not_harvested()
        assert {"poll", "settle", "sync"} <= stages if stride == 1 else len(stages) > 3


@pytest.mark.parametrize("call", ["cancel", "result", "wait", "map", "map of jobs"])
def test_ctrl_c_at_any_point_of_another_call_leaves_a_working_pool(stride, gate, call):
    def step():
        if call == "cancel":
            futures[-1].cancel()
        elif call == "result":
            with pytest.raises(TimeoutError):
                futures[-1].result(0.0001)
        elif call == "wait":
            cf.wait(futures[-1:], timeout=0)
        else:
            maps.append(view.map(len, iter([[], "a"])))

    maps = []
    with mpqueue.Pool(1) as pool:
        gate.block(pool, 1)
        futures = [pool.submit(abs, -1)]
        view = pool.options(retries=int(call == "map of jobs"))
        for _ in interrupt_everywhere(step, stride):
            futures.append(pool.submit(abs, -1))
        gate.open()
        pool.drain(20)
        assert all(future.cancelled() or future.result(0) == 1 for future in futures)
        assert not cf.wait(futures, timeout=0).not_done and all(list(each) == [0, 1] for each in maps)


def test_ctrl_c_at_any_point_of_a_map_that_its_reader_sends_and_settles_leaves_a_working_pool(stride):
    def step():
        assert list(pool.map(abs, range(-9, 0))) == list(range(9, 0, -1))

    with mpqueue.Pool(1, follow=False) as pool:
        step()
        for _ in interrupt_everywhere(step, stride):
            pool.drain(20)
            step()


def test_a_batch_that_is_sent_between_ctrl_c_and_the_cancelling_of_its_map_ends(make_pool, gate, monkeypatch):
    def stage_and_interrupt(batcher, batch, stage=Batcher.stage):
        stage(batcher, batch)
        raise KeyboardInterrupt

    def cancel_late(map, cancel=Map.cancel):
        pool._engine.wake()
        gate.await_jobs()
        cancel(map)

    pool = make_pool(1)
    monkeypatch.setattr(Batcher, "stage", stage_and_interrupt)
    monkeypatch.setattr(Map, "cancel", cancel_late)
    with pytest.raises(KeyboardInterrupt):
        pool.map(gate, [1])
    gate.open()
    pool.drain(20)


@pytest.mark.parametrize("call", ["submit", "map"])
def test_ctrl_c_at_any_point_of_an_inline_pools_work_strands_no_job(call):
    def step():
        assert pool.submit(abs, -1).result() == 1 if call == "submit" else list(pool.map(abs, [-1])) == [1]

    with mpqueue.Pool(inline=True, on_event=lambda event: None) as pool:
        for _ in interrupt_everywhere(step, 11 if EXHAUSTIVE else 101):
            assert mpqueue.current_worker() is None
            pool.drain(20)
            step()


def unguarded_jumps(code):
    """The lines of jumps that CPython leaves outside the handler of their loop. It looks for signals at each."""
    bytecode = dis.Bytecode(code)
    guarded = {offset for entry in bytecode.exception_entries for offset in range(entry.start, entry.end)}
    for step in bytecode:
        if step.opname == "JUMP_BACKWARD" and step.argval in guarded and step.offset not in guarded:
            yield step.positions.lineno
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and inner.co_name != "<genexpr>":
            yield from unguarded_jumps(inner)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="handlers are a table from Python 3.11")
def test_ctrl_c_at_the_end_of_a_loop_cannot_keep_a_lock():
    found = []
    for path in Path(mpqueue.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        locked = {
            line
            for node in ast.walk(tree)
            if isinstance(node, ast.With)
            and re.search("mutex|lock|inside|_stepping", ast.unparse(node.items[0]))
            for line in range(node.body[0].lineno, node.end_lineno + 1)
        }
        found += [f"{path}:{line}" for line in unguarded_jumps(compile(tree, path, "exec")) if line in locked]
    assert not found


@pytest.mark.parametrize("start", ["start", "wake"])
def test_a_signal_handler_may_stop_the_pool_while_it_starts_or_wakes_its_scheduler(stride, start):
    for steps in range(0, 60, min(stride, 4)):
        with mpqueue.Pool(1) as pool:
            if start == "wake":
                pool.start()
            with Tripwire(steps, lambda _, pool=pool: pool.stop(), start=start):
                getattr(pool._engine, start)()
        assert pool._engine.closed
