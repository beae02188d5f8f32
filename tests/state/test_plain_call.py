"""A job gives what the plain call gives: kinds of state, sizes, moments of change, homes and templates."""

import textwrap
from pathlib import Path

import pytest

from tests.programs import EXHAUSTIVE

WORLD = Path(__file__).with_name("world.py").read_text()


@pytest.fixture(params=["script", "module"])
def run_in_world(programs, request):
    """Runs a program in which `world` is the script itself, or a module of the user's."""

    def run(source):
        if request.param == "script":
            start = f"{WORLD}\nworld = sys.modules[__name__]\n"
        else:
            (programs.folder / "world.py").write_text(WORLD)
            start = "import world\n"
        start += f"EDITS = world.edits(world)\n{EXHAUSTIVE = }\n"
        if request.param == "script" and not programs.platform.fork:  # nothing makes its lock again
            start += "del EDITS['guarded'], world.READERS['guarded'], GUARDED\n"
        programs.run(start + textwrap.dedent(source))

    return run


@pytest.mark.parametrize(
    ("size", "first"), [(3, "all"), (20_000, "another"), *[(3, "another"), (20_000, "all")] * EXHAUSTIVE]
)
def test_each_edit_is_seen_whenever_it_is_made(run_in_world, size, first):
    """After "another" first job, the state is first looked at when it may have changed since the start."""
    run_in_world(f"""
        import itertools
        def main():
            world.build({size})
            numbers = itertools.count(1)
            def edit_all():
                for edits in EDITS.values():
                    edits[0](next(numbers))
            edit_all()
            with Pool(2) as pool:
                edit_all()
                assert pool.submit(world.read_all if {first!r} == "all" else abs, 0).result() in (0, world.read_all())
                edit_all()
                for kind, edits in EDITS.items():
                    reader = world.READERS[kind]
                    assert pool.submit(reader).result() == reader(), kind
                    for edit in edits:
                        edit(next(numbers))
                        assert pool.submit(reader).result() == reader(), kind
                        edit(next(numbers))
                        assert list(pool.map(lambda _: reader(), range(4))) == [reader()] * 4, kind
        main()
    """)


def test_random_edits_between_jobs_never_change_the_answer(run_in_world):
    """Jobs wait, overtake each other and meet new workers, and each must still see the state of its own call."""
    run_in_world("""
        import copy, itertools
        from hypothesis import HealthCheck, given, settings, strategies as st

        def main():
            numbers = itertools.count(1)
            kinds = st.sampled_from(sorted(set(EDITS) - {"computed name"}))
            calls = st.sampled_from(["submit", "urgent", "map", "all"])
            steps = st.tuples(st.lists(st.tuples(kinds, st.integers(0, 3)), max_size=3), calls, kinds, st.booleans())

            @settings(derandomize=True, database=None, deadline=None, max_examples=12 if EXHAUSTIVE else 4,
                      suppress_health_check=list(HealthCheck))
            @given(st.lists(steps, min_size=8, max_size=25), st.sampled_from([2, 30]))
            def check(steps, size):
                world.build(size)
                pending = []
                for edits, call, kind, wait in steps:
                    for edited, which in [*edits, (kind, 0)][: 3]:
                        EDITS[edited][which % len(EDITS[edited])](next(numbers))
                    world.derived.cache_clear()
                    reader = world.read_all if call == "all" else world.READERS[kind]
                    if call == "map":
                        get = pool.map(lambda _: reader(), range(1)).__next__
                    else:
                        get = pool.options(queue="urgent" if call == "urgent" else "default").submit(reader).result
                    pending.append((get, copy.deepcopy(reader()), call, kind))
                    while wait and pending:
                        get, expected, *step = pending.pop()
                        assert get() == expected, step
                for get, expected, *step in pending:
                    assert get() == expected, step

            # The edits are all plain. With an initializer, one that is not gets a warning whether jobs wait or not.
            with Pool(2, queues={"default": 1, "urgent": 100}, max_tasks_per_child=40, initializer=int) as pool:
                check()
        main()
    """)
