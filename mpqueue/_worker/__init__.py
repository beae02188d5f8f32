"""What runs in the children: the template, and the workers that it forks."""

from .._compiled import prefer

prefer(__name__, __path__)
