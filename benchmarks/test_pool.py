"""The rows of `mpqueue bench`."""

import pytest

from mpqueue._cli.bench import rows

pytestmark = pytest.mark.timeout(0)  # each trial has a limit of its own

ROWS = rows.ROWS


def test_row(row, subject, hold_to_target):
    hold_to_target(row, subject)
