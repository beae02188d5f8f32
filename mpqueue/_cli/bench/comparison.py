"""Takes a row's samples, with the subjects in turn, and sets mpqueue against the best peer."""

from __future__ import annotations

import json
import math
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from mpqueue._cli.bench.rows import BenchRow
from mpqueue._cli.bench.subjects import SUBJECTS, Mpqueue, Subject
from mpqueue._cli.bench.timing import Effort, Sample

PATIENCE = 600


class TrialFailed(Exception):
    """A subject crashed, hung or gave a wrong result."""


def in_clean_process(measure: Callable[[], Sample], variables: Mapping[str, str]) -> Sample:
    with tempfile.TemporaryDirectory(prefix="mpqueue-bench-") as folder:
        try:
            trial = subprocess.run(
                [sys.executable, "-m", "mpqueue._cli.bench.trial"],
                input=pickle.dumps(measure),
                capture_output=True,
                cwd=folder,
                env={
                    **os.environ,
                    **variables,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                },
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired:
            raise TrialFailed(f"no result in {PATIENCE} s") from None
    if trial.returncode:
        raise TrialFailed(trial.stderr.decode(errors="replace").strip() or f"exit code {trial.returncode}")
    return Sample(*json.loads(trial.stdout.splitlines()[-1]))


@dataclass
class Comparison:
    row: BenchRow
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    skipped: str | None = None

    @property
    def values(self) -> dict[str, float]:
        """Each subject's median. A sample that is NaN means that there was no figure to find."""
        found = {
            name: [sample.value for sample in samples if not math.isnan(sample.value)]
            for name, samples in self.samples.items()
        }
        return {name: statistics.median(values) for name, values in found.items() if values}

    @property
    def best_peer(self) -> str | None:
        peers = {name: value for name, value in self.values.items() if name != Mpqueue.name}
        return (max if self.row.higher_is_better else min)(peers, key=peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        if self.best_peer is None or Mpqueue.name not in self.values:
            return None
        return self.lead(self.values[self.best_peer])

    @property
    def memory_ratio(self) -> float | None:
        """mpqueue's peak memory over the best peer's."""
        own, peer = (self.samples.get(name or "", []) for name in (Mpqueue.name, self.best_peer))
        peaks = [max((sample.memory for sample in samples), default=0) for samples in (own, peer)]
        return peaks[0] / peaks[1] if all(peaks) else None

    def lead(self, other: float) -> float:
        """How many times better than that figure mpqueue's is."""
        own = self.values[Mpqueue.name]
        return own / other if self.row.higher_is_better else other / own


def compare(row: BenchRow, effort: Effort, subjects: Collection[type[Subject]] = SUBJECTS) -> Comparison:
    if missing := row.missing():
        return Comparison(row, skipped=f"needs {' and '.join(missing)}")
    entrants = [subject for subject in row.subjects if subject in subjects and subject.installed()]
    if not entrants:
        return Comparison(row, skipped="none of the chosen subjects takes part")
    comparison = Comparison(row)
    for _ in range(effort.rounds):  # in turn, so that a busy spell on the machine is shared out
        for subject in entrants:
            if subject.name in comparison.errors:
                continue
            try:
                variables = {} if subject is Mpqueue else dict(row.peers_environment)
                sample = in_clean_process(partial(row.workload, subject, effort), variables)
                comparison.samples.setdefault(subject.name, []).append(sample)
            except TrialFailed as error:
                comparison.errors[subject.name] = str(error)
                comparison.samples.pop(subject.name, None)
    return comparison
