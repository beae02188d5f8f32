"""Runs work that was written for other libraries on mpqueue. `joblib` and `dask` need the extra of that name."""


def _missing(extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"mpqueue.integrations.{extra} needs mpqueue's {extra!r} extra. In a checkout of mpqueue, run"
        f' `pip install ".[{extra}]"`; or give its git URL: `pip install "mpqueue[{extra}] @ git+URL"`.'
    )
