"""Jobs see JAX's configuration. The arguments are the kind of pool, and whether it follows."""

import logging
import multiprocessing
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from mpqueue import Pool

kind, follow = sys.argv[1], sys.argv[2] == "follows"
warnings.filterwarnings("ignore", ".*state has taken")  # That depends on the machine.


def new_pool():
    return Pool(1, multiprocessing.get_context("spawn") if kind == "fresh" else None, follow=follow)


def seen():
    names = "jax_numpy_dtype_promotion", "jax_default_matmul_precision", "jax_debug_nans"
    return str(jnp.ones(1).dtype), *(str(getattr(jax.config, name)) for name in names)


def is_wide(_):
    return jnp.ones(1).dtype == "float64"


def ask(pool):
    return pool.submit(seen).result()


# Nothing here may compute with JAX yet, or the pools would all be fresh.
FIRST = ("float32", *(str(each) for each in (jax.config.jax_numpy_dtype_promotion, None, False)))
with new_pool() as pool:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        inside = ("float64", str(jax.config.jax_numpy_dtype_promotion), "None", "True")
        assert ask(pool) == inside != FIRST
    assert ask(pool) == (FIRST if follow else inside)
    assert hasattr(pool.submit(int, "x").exception(), "__notes__") == (kind == "fresh")
    if follow:
        pool.submit(lambda: jax.config.update("jax_debug_nans", True)).result()
        assert ask(pool)[3] == "True"

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
with new_pool() as pool:
    assert ask(pool) == ("float64", *FIRST[1:])
    jax.config.update("jax_enable_x64", False)
    with jax.default_matmul_precision("highest"):
        assert ask(pool) == (("float32", FIRST[1], "highest", "False") if follow else ("float64", *FIRST[1:]))

with jax.enable_x64(True):
    THIRD = jnp.ones(1) / 3
with new_pool() as pool, jax.default_device(jax.devices()[1]):
    assert pool.submit(lambda: jnp.ones(1).device.id).result() == 1
    arrays = pool.submit(lambda given: (THIRD, given), THIRD).result()
    assert [np.asarray(each).tolist() for each in arrays] == [[1 / 3]] * 2

with Pool(inline=True) as pool:
    logging.disable()  # It would report the discard.
    for wide in False, True:
        with jax.enable_x64(wide):
            assert list(pool.map(is_wide, [1], checkpoint="kept")) == [wide]
print("all held")
