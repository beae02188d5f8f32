"""PyTorch is imported by one program only, since it would slow down every later fork of the tests' process."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.programs import on_both_platforms


@on_both_platforms
@pytest.mark.skipif(not (find_spec("torch") or os.environ.get("MPQUEUE_TORCH")), reason="needs PyTorch")
def test_tensors_travel_as_arrays_do(programs):
    out = programs.run(Path(__file__).with_name("tensor_program.py").read_text())
    assert "a_tensor_in_shared_memory_stays_shared" in out
