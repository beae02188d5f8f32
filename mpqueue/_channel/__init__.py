"""Bytes between processes. Any of them may be killed at any instruction."""

from .._compiled import prefer

prefer(__name__, __path__)
