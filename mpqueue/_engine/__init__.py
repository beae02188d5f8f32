"""Runs in the caller: takes each job from its acceptance to its one end. `engine.py` is the way in."""

from .._compiled import prefer

prefer(__name__, __path__)
