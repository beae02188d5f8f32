"""`options(seed=)`."""

import random

import numpy as np

import mpqueue
from tests.programs import on_both_platforms

SCRIPT = """
    import random, functools, numpy as np
    rng, other, legacy, own = np.random.default_rng(), np.random.default_rng(), np.random.RandomState(), random.Random()
    root = np.random.SeedSequence()
    hidden = {"deep": [np.random.default_rng()]}

    class Item:
        source = random.Random()
        def draw(self):
            return self.source.random(), hidden["deep"][0].random()

    def draw(held, item):
        child = np.random.default_rng(root.spawn(1)[0])
        return (
            random.gauss(0, 1), np.random.normal(), rng.random(), other.random(), legacy.normal(), own.gauss(0, 1),
            child.random(), rng.spawn(1)[0].random(), held.random(), *item.draw(), mpqueue.current_job().seed,
        )

    def flaky(held, item):
        drawn = draw(held, item)
        if mpqueue.current_job().attempt == 1:
            raise OSError
        return drawn

    items, job = [Item() for _ in range(40)], functools.partial(draw, np.random.default_rng())
"""


@on_both_platforms
def test_the_numbers_are_the_same_however_the_jobs_are_run(programs):
    source = f"""{SCRIPT}
    with Pool(1) as pool:
        first = list(pool.options(seed=7).map(job, items))
    assert len({{number for row in first for number in row}}) == 40 * 12
    for settings in dict(max_workers=3), dict(max_tasks_per_child=30), dict(inline=True):
        with Pool(**settings) as pool:
            list(pool.map(job, items))
            view = pool.options(seed=7)
            assert list(view.map(job, items)) == list(view.map(job, iter(items), chunksize=7)) == first
            assert [view.options(id=n + 1).submit(job, items[n]).result() for n in range(40)] == first
            again = view.options(retries=1, backoff=0).map(functools.partial(flaky, *job.args), items)
            assert list(again) == first
            assert not set(first[0]) & set(next(pool.options(seed=8).map(job, items)))
    print(first)
    """
    assert programs.run(source) == programs.run(source)


def test_a_library_that_the_job_imports_is_seeded_too(programs):
    programs.run("""
        def draw(_):
            import numpy
            return numpy.random.random()

        runs = []
        for settings in dict(max_workers=1), dict(max_workers=3), dict(inline=True):
            with Pool(**settings) as pool:
                runs.append(list(pool.options(seed=0).map(draw, range(9))))
        assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 9
    """)


def test_a_generator_that_the_initializer_makes_is_seeded_too(programs):
    programs.run("""
        import random

        def prepare():
            global rng
            rng = random.Random()

        runs = []
        for workers in 1, 3:
            with Pool(workers, initializer=prepare) as pool:
                runs.append(list(pool.options(seed=0).map(lambda _: rng.random(), range(9))))
        assert runs[0] == runs[1]
    """)


GLOBAL = np.random.default_rng(1)


def draw(_=None):
    return random.random(), np.random.random(), GLOBAL.random()


def test_a_seeded_job_leaves_the_generators_as_they_were(make_pool):
    pool = make_pool(1)
    after = []
    for _ in range(2):
        pool.options(seed=1).submit(draw).result()
        after.append(pool.submit(draw).result())
    assert not set(after[0]) & set(after[1])
    states = lambda: (random.getstate(), str(np.random.get_state()), GLOBAL.bit_generator.state)  # noqa: E731
    before = states()
    list(make_pool(inline=True).options(seed=1).map(draw, range(5)))
    assert states() == before


def test_a_generator_that_is_an_argument_stays_an_exact_copy(pool):
    drawn = pool.options(seed=1).map(random.Random.random, [random.Random(5), random.Random(6)])
    assert list(drawn) == [random.Random(5).random(), random.Random(6).random()]


def own_seed(_=None):
    return mpqueue.current_job().seed


def test_each_job_has_an_integer_of_its_own_that_any_library_takes(pool):
    seeds = list(pool.options(seed=2**80).map(own_seed, range(2000)))
    assert len(set(seeds)) == 2000 and all(0 <= seed < 2**31 for seed in seeds)
    assert pool.submit(own_seed).result() is None
