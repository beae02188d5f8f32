"""What a job sees of its caller: the user's code and data, and the settings of the process.

`docs/architecture.md` names its parts.
"""

from .._compiled import prefer

prefer(__name__, __path__)
