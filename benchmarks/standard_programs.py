"""Programs that others wrote for the standard pool. Usage: standard_programs.py PROGRAM standard|mpqueue

Each works in the current folder, with two workers, and prints its results.
"""

import multiprocessing
import multiprocessing.context
import os
import shutil
import sys
from pathlib import Path

WORKERS = 2


def change_the_import():
    """As if the program had imported our class. It is loaded only when the program makes a pool."""

    def pool(*args, **kwargs):
        from mpqueue.integrations.multiprocessing import Pool

        return Pool(*args, **kwargs)

    multiprocessing.Pool = pool
    multiprocessing.context.BaseContext.Pool = lambda context, *args, **kwargs: pool(
        *args, context=context, **kwargs
    )


def flake8():
    from flake8.main.cli import main

    for package in "asyncio", "email":
        shutil.copytree(Path(os.__file__).with_name(package), package, dirs_exist_ok=True)
    main([f"-j{WORKERS}", "--isolated", "asyncio", "email"])


def sqlfluff():
    from sqlfluff.core import Linter

    for n in range(40):
        columns = ",".join(f"sum(t.c{each}) total{each}" for each in range(8))
        Path(f"query{n}.sql").write_text(f"SELECT t.a,{columns} from table{n} t where t.b>{n} GROUP by t.a\n")
    for record in Linter(dialect="ansi").lint_paths((".",), processes=WORKERS).as_records():
        print(record["filepath"], record["violations"])


_DJANGO_TESTS = """
from django.contrib.auth.models import User
from django.test import TestCase

def test_users(self):
    for n in range(100):
        User.objects.create(username=f"user{n}")
        self.assertEqual(User.objects.filter(username__startswith="user").count(), n + 1)

for number in range(30):
    name = f"Users{number}"
    globals()[name] = type(name, (TestCase,), {"test_users": test_users, "__module__": __name__})
"""


def django():
    import django
    from django.conf import settings
    from django.test.runner import DiscoverRunner

    Path("test_users.py").write_text(_DJANGO_TESTS)
    sys.path.insert(0, os.getcwd())
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    )
    django.setup()

    class Runner(DiscoverRunner):
        def suite_result(self, suite, result, **kwargs):
            print(result.testsRun, result.failures, result.errors)

    Runner(parallel=WORKERS, verbosity=0).run_tests(["test_users"])


DATA = None


def log_probability(position):
    return -0.5 * float(((DATA[:100_000] - position[0]) ** 2).mean() + (position[1:] ** 2).sum())


def emcee():
    """It calls `map` twice for each step, and its function reads a global of 100 MB."""
    global DATA
    import emcee
    import numpy as np

    np.random.seed(1)
    DATA = np.random.rand(12_500_000)
    with multiprocessing.Pool(WORKERS) as pool:
        sampler = emcee.EnsembleSampler(32, 4, log_probability, pool=pool)
        sampler.run_mcmc(np.random.rand(32, 4), 400)
    print(sampler.get_chain().sum())


def energy(position):
    return sum((each * step % 7 - 3) ** 2 for each in position.tolist() for step in range(500))


def differential_evolution():
    from scipy.optimize import differential_evolution

    found = differential_evolution(
        energy, [(-2, 2)] * 4, maxiter=100, tol=0, seed=1, polish=False, updating="deferred", workers=WORKERS
    )
    print(found.x, found.fun, found.nfev)


PROGRAMS = {each.__name__: each for each in (flake8, sqlfluff, django, emcee, differential_evolution)}

if __name__ == "__main__":
    if sys.argv[2] == "mpqueue":
        change_the_import()
    PROGRAMS[sys.argv[1]]()
