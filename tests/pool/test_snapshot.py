"""From Python 3.15, asyncio reads a future by `_get_snapshot`, which the base class answers from its own fields."""

import concurrent.futures


def test_a_snapshot_tells_each_state_of_a_future(make_pool, gate):
    pool = make_pool(1)
    [blocker] = gate.block(pool, 1)
    good, bad, cancelled = pool.submit(list, "ab"), pool.submit(int, "x"), pool.submit(int)
    assert cancelled.cancel()
    assert blocker._get_snapshot() == good._get_snapshot() == (False, False, None, None)
    gate.open()
    concurrent.futures.wait([good, bad], 30)
    assert good._get_snapshot() == (True, False, ["a", "b"], None)
    assert bad._get_snapshot() == (True, False, None, bad.exception())
    assert cancelled._get_snapshot() == (True, True, None, None)
