"""No two workers repeat each other's random numbers, and a seeded script repeats its own."""

import ast
import copy
import os
import random
import subprocess
import sys
import textwrap
import weakref

import numpy as np
import pytest

from mpqueue._state.libraries.generators import is_generator
from mpqueue._state.randomness import streams as randomness
from mpqueue._state.randomness.streams import Seed, Streams
from tests.programs import ROOT

PRELUDE = """
import os, pickle, random, sys
from mpqueue._state.randomness.streams import Streams, caller_seed
def in_worker(job, seed, pool, worker):
    return in_child(lambda: (Streams(seed, pool, worker).seed_modules(), job())[1])
def in_child(job):
    read, write = os.pipe()
    if not os.fork():
        try:
            os.write(write, pickle.dumps(job()))
        finally:
            os._exit(0)
    os.close(write)
    os.wait()
    return pickle.loads(os.read(read, 65536))
def draw():
    import numpy.random
    return random.gauss(0, 1), numpy.random.normal()
"""


def run(source):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    return ast.literal_eval(subprocess.check_output(command, env=environment, text=True))


class Congruential(random.Random):
    def seed(self, seed):
        self.value = seed % 2**64

    def random(self):
        self.value = (self.value * 6364136223846793005 + 1) % 2**64
        return self.value / 2**64


KINDS = {
    "Random": random.Random,
    "subclass": Congruential,
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "MT19937": np.random.MT19937,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def lineage_restored(monkeypatch):
    monkeypatch.setattr(randomness, "_lineage", ())


def streams(pool=0, worker=0):
    return Streams(Seed((), {}), pool, worker)


def gaussian(generator):
    if isinstance(generator, np.random.BitGenerator):
        generator = np.random.Generator(generator)
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.normal()


@each_kind
def test_no_two_pools_workers_arrivals_or_seeds_repeat_but_a_second_run_does(make):
    def one_run():
        drawn = []
        for worker in streams(0, 0), streams(0, 1), streams(1, 0):
            for _ in range(2):
                arrival = [make(1), make(2)]
                for generator in arrival:
                    gaussian(generator)  # Some now hold the second of a pair.
                worker.derive(arrival)
                drawn += map(gaussian, arrival)
        return drawn

    first = one_run()
    assert len(set(first)) == 12 and first == one_run()


@each_kind
def test_equal_generators_that_arrive_together_stay_equal(make):
    one, other = make(1), make(1)
    streams().derive([one, other, one])
    assert gaussian(one) == gaussian(other) != gaussian(make(1))


def test_a_seed_that_is_set_after_the_arrival_stands():
    worker, plain, legacy, modern = (
        streams(),
        random.Random(),
        np.random.RandomState(),
        np.random.default_rng(),
    )
    worker.derive([plain, legacy, modern])
    plain.seed(7)
    legacy.seed(7)
    modern.bit_generator.state = np.random.PCG64(7).state
    worker.derive([plain, legacy, modern.bit_generator])
    expected = random.Random(7), np.random.RandomState(7), np.random.default_rng(7)
    assert list(map(gaussian, [plain, legacy, modern])) == list(map(gaussian, expected))


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy 1.25 added spawn")
def test_spawned_children_differ_between_workers():
    original = np.random.default_rng(1)
    copies = [copy.deepcopy(original), copy.deepcopy(original)]
    for worker, generator in enumerate(copies):
        streams(0, worker).derive([generator])
    assert len({generator.spawn(1)[0].random() for generator in [original, *copies]}) == 3


def test_a_worker_keeps_no_generator_alive():
    worker, arrival = streams(), [random.Random(), np.random.default_rng()]
    worker.derive(arrival)
    watched = [weakref.ref(arrival[0]), weakref.ref(arrival[1].bit_generator.lock)]
    arrival.clear()
    assert [reference() for reference in watched] == [None, None]


def test_only_generators_with_a_state_of_their_own_count():
    assert all(is_generator(make(1)) for make in KINDS.values())
    hidden = [random.random.__self__, np.random.mtrand._rand, np.random.get_bit_generator()]
    assert not any(map(is_generator, [*hidden, random.SystemRandom(), random.Random, np.zeros(2), None]))


@pytest.mark.parametrize("seeded", [0, 1], ids=["random", "numpy"])
def test_a_script_repeats_for_the_module_that_it_seeded(seeded):
    script = f"""
        import numpy.random
        module = [random, numpy.random][{seeded}]
        module.seed(1)
        draw()
        seed = caller_seed()
        drawn = [in_worker(draw, seed, *serials) for serials in [(0, 0), (0, 1), (1, 0)]] + [draw()]
        module.seed(1)
        assert [draw(), draw()][1][{seeded}] == drawn[-1][{seeded}], "the caller's stream has moved"
        print(list(zip(*drawn)))
    """
    first, second = run(script), run(script)
    assert first[seeded] == second[seeded] and len(set(first[seeded])) == 4
    assert len({*first[1 - seeded], *second[1 - seeded]}) == 8


def test_numpy_is_seeded_when_a_worker_imports_it_but_not_in_the_children_of_a_job():
    first, again, other, children = run("""
        seed = in_child(lambda: (draw(), caller_seed())[1])
        drawn = [in_worker(draw, seed, 0, worker)[1] for worker in (0, 0, 1)]
        print([*drawn, in_worker(lambda: [in_child(draw)[1], in_child(draw)[1]], seed, 0, 0)])
    """)
    assert first == again and len({first, other, *children}) == 4


def test_workers_differ_when_only_their_template_has_numpy():
    first, second = run("""
        seed = caller_seed()
        draw()
        print([in_worker(draw, seed, 0, worker)[1] for worker in (0, 1)])
    """)
    assert first != second


def test_pools_that_jobs_make_do_not_repeat_each_other():
    first, second = run("""
        def inner_job(seed):
            Streams(seed, 0, 0).derive([generator := random.Random(1)])
            return generator.random()
        def job():
            seed = caller_seed()
            return in_child(lambda: inner_job(seed))
        print([in_worker(job, caller_seed(), 0, worker) for worker in (0, 1)])
    """)
    assert first != second


def test_a_seed_sequence_spawns_other_children_in_each_worker_and_keeps_its_seed():
    roots = [np.random.SeedSequence(1) for _ in range(3)]
    for worker, root in enumerate(roots[1:]):
        assert is_generator(root)
        streams(0, worker).derive([root])
    assert len({root.generate_state(1)[0] for root in roots}) == 1
    assert len({root.spawn(1)[0].generate_state(1)[0] for root in roots}) == 3
    assert not is_generator(roots[0].spawn(1)[0])
