"""Runs other libraries' work on a `Pool`. Each module needs the extra of its own name."""


def _missing(extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"mpqueue.integrations.{extra} needs mpqueue's {extra!r} extra. In a checkout of mpqueue, run"
        f' `pip install ".[{extra}]"`; or give its git URL: `pip install "mpqueue[{extra}] @ git+URL"`.'
    )
