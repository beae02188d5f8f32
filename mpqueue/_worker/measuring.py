"""Lets coverage.py see the code that runs in workers, when it is measuring the caller."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

# A worker may run none of the code.
_QUIET = ["no-data-collected", "module-not-imported", "module-not-measured"]


def coverage_settings() -> dict[str, Any] | None:
    coverage = sys.modules.get("coverage")
    current = coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None
    if current is None:
        return None
    option = current.get_option
    return {
        "config_file": current.config.config_file or False,
        "data_file": os.path.abspath(option("run:data_file")),
        **{
            name: option(f"run:{name}") or None
            for name in ("branch", "source", "source_pkgs", "include", "omit")
        },
    }


@contextlib.contextmanager
def measured(settings: dict[str, Any] | None) -> Iterator[None]:
    """Each worker writes a data file of its own, for `coverage combine`."""
    if settings is None:
        yield
        return
    import coverage

    if own := coverage.Coverage.current():  # inherited, or started by coverage's support for multiprocessing
        own.set_option("run:disable_warnings", _QUIET)
    measurement = coverage.Coverage(**settings, data_suffix=True)
    measurement.set_option("run:disable_warnings", _QUIET)
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
        measurement.save()
