import collections
import contextlib
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpqueue._channel.layout import INLINE, JOB, REPORT_SLOTS, VALUE, Descriptors, Layout
from mpqueue._channel.ring import CallerEnd, WorkerEnd
from mpqueue._policy.weights import pick

both_locks = pytest.mark.parametrize("robust", [True, False])


@contextlib.contextmanager
def rings(layout, robust):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpqueue._channel.lock.ROBUST", robust)
        fds = Descriptors.open(layout)
    caller = CallerEnd(layout, fds)
    try:
        yield caller, [WorkerEnd(layout, fds, index) for index in range(layout.workers)]
    finally:
        caller.close()
        fds.close()


def record(ticket, payload):
    return JOB.pack(ticket, len(payload), 0, 1, b"") + payload


steps = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 1), st.binary(max_size=INLINE)),
    st.tuples(st.just("add_many"), st.integers(0, 1), st.binary(max_size=9)),
    st.tuples(st.just("withdraw"), st.integers(0, 30), st.none()),
    st.tuples(st.just("exchange"), st.integers(0, 1), st.binary(max_size=INLINE)),
    st.tuples(st.just("harvest"), st.none(), st.none()),
)


@both_locks
@given(slots=st.integers(1, 5), script=st.lists(steps, max_size=80))
def test_the_rings_behave_like_bounded_queues(robust, slots, script):
    queues, credits, reports = [collections.deque(), collections.deque()], [0, 0], []
    placed, running, claimed = [], [0, 0], set()
    with rings(Layout(2, (2, 1), slots), robust) as (caller, workers):
        for step, which, payload in script:
            if step == "add":
                position = caller.add(which, record(len(placed) + 1, payload))
                assert (position >= 0) == (len(queues[which]) < slots)
                if position >= 0:
                    placed.append((which, position))
                    queues[which].append([len(placed), payload])
            elif step == "add_many":
                assert caller.room(which) == slots - len(queues[which])
                records = []
                for position in range(caller.tail(which), caller.tail(which) + caller.room(which)):
                    placed.append((which, position))
                    queues[which].append([len(placed), payload])
                    records.append(record(len(placed), payload))
                caller.add_many(which, records)
            elif step == "withdraw" and which < len(placed):
                entry = next((each for queue in queues for each in queue if each[0] == which + 1), None)
                if entry:
                    assert caller.withdraw(*placed[which])
                    entry[0] = 0
                elif which + 1 in claimed and caller.ticket(*placed[which]) == which + 1:
                    assert not caller.withdraw(*placed[which])
            elif step == "exchange":
                if running[which]:
                    reports.append((running[which], which, payload))
                expected = None
                while expected is None and (ready := [lane for lane in (0, 1) if queues[lane]]):
                    entry = queues[pick((2, 1), credits, ready)].popleft()
                    expected = entry if entry[0] else None
                claim = workers[which].exchange(running[which], VALUE, payload)
                assert (claim and [claim[0], claim[4]]) == expected
                running[which] = expected[0] if expected else 0
                claimed.add(running[which])
                assert caller.rows[which].ticket == running[which]
            elif step == "harvest":
                found = [caller.report(position) for position in range(caller.read, caller.sync())]
                assert [(ticket, worker, data) for ticket, _, data, worker, _, _ in found] == reports
                glances = caller.glances(caller.sync())
                assert [(ticket, start[:size]) for ticket, size, _, start in glances] == [
                    (each[0], each[2][:32]) for each in found
                ]
                caller.read += len(found)
                reports.clear()


@both_locks
def test_report_slots_are_reused(robust):
    with rings(Layout(1, (1,), 2), robust) as (caller, [worker]):
        for first in range(1, 3 * REPORT_SLOTS, 7):
            for ticket in range(first, first + 7):
                worker.exchange(ticket, VALUE, b"%d" % ticket)
            assert [glance[0] for glance in caller.glances(caller.sync())] == list(range(first, first + 7))
            assert caller.report(caller.read)[2] == b"%d" % first
            caller.read += 7


@both_locks
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_lock_survives_its_owner(robust):
    with rings(Layout(1, (1,), 2), robust) as (caller, [worker]):
        for ticket in 1, 2, 3:
            if not (pid := os.fork()):
                with worker.lock.held():
                    os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(pid, 0)
            if ticket == 2:  # as if Ctrl-C came just after the owner was found dead
                caller.lock.take()
                caller.lock.abandon()
            caller.add(0, record(ticket, b""))
            assert worker.exchange(0, VALUE, b"")[0] == ticket
