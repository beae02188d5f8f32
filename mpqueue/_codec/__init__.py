"""Objects to bytes and back: values, functions, the script's globals, exceptions."""

from .._compiled import prefer

prefer(__name__, __path__)
