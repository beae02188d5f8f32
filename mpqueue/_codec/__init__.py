"""Objects to bytes and back: values, functions, arrays and exceptions.

    a pool's ends     `values.py` makes packets; `caller.py` and `worker.py` add what each end knows
    the pickler       `pickler.py`, which hands each kind of object to one of the files in the next three rows
    code              `functions.py`, `classes.py`, `catalog.py`, `sentinels.py`, `lazy_imports.py`
    errors            `exception_state.py`; `exceptions.py` and `frames.py` add the traceback
    libraries         `arrays.py`, `memory.py`, `copies.py`, `arrow.py`, `sparse.py`, `tensors.py`, `jax_arrays.py`
    batches           `forms.py` and `series.py` are short cuts past a packet for each value
    other uses        `sharing.py` is `share`, and `portable.py` makes the results that checkpoints keep

A checkpoint names the functions that rebuild its results, so these must keep their modules, names and parameters.
"""

from .._compiled import prefer

prefer(__name__, __path__)
