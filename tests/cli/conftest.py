from tests.cli.shell import each_store, mpq  # noqa: F401
from tests.durable.support import cached_bytecode, location, spawn  # noqa: F401
