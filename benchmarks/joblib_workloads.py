"""The same joblib program on mpqueue's backend and on joblib's default, loky."""

from mpqueue._cli.bench import jobs
from mpqueue._cli.bench.subjects import WORKERS, Mpqueue
from mpqueue._cli.bench.timing import expect, median_time, rate
from mpqueue._cli.bench.workloads import steps_for


def on_backend(subject, effort, program, calls):
    """The calls a second of a program on warm workers, checked against a run in the caller."""
    from joblib import parallel_config

    import mpqueue.integrations.joblib  # noqa: F401

    with parallel_config(backend="sequential"):
        check = expect(program())
    with parallel_config(backend="mpqueue" if subject is Mpqueue else "loky", n_jobs=WORKERS):
        check(program())
        check(program())  # the first may have ended before the second worker had started
        return rate(calls, median_time(program, check, effort.seconds))


def mapped(subject, effort, job, items):
    from joblib import Parallel, delayed

    return on_backend(subject, effort, lambda: Parallel()(delayed(job)(item) for item in items), len(items))


def empty_calls(subject, effort):
    return mapped(subject, effort, jobs.echo, range(effort.size(100_000)))


def millisecond_calls(subject, effort):
    return mapped(subject, effort, jobs.count, [steps_for(1000)] * effort.size(1000))


def new_arrays(subject, effort):
    import numpy as np

    return mapped(
        subject, effort, np.sum, [np.full(10**6, index) for index in range(effort.size(40, least=4))]
    )


def one_array(subject, effort):
    import numpy as np

    return mapped(subject, effort, np.sum, [np.arange(10**7)] * effort.size(40, least=4))


def grid_search(subject, effort):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    digits, depths = load_digits(return_X_y=True), range(1, 1 + effort.size(20, least=2))
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": depths}, cv=5, refit=False)
    return on_backend(
        subject, effort, lambda: list(search.fit(*digits).cv_results_["mean_test_score"]), 5 * len(depths)
    )
