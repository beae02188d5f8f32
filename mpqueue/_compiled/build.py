"""Makes the compiled form with Cython. Hatchling runs this file as a build hook, without importing the package."""

from __future__ import annotations

import os
import runpy
import shutil
import sysconfig
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HERE = Path(__file__).parent
_PACKAGE = _HERE.parent
_LOADER = runpy.run_path(str(_HERE / "__init__.py"))

_DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # Annotations are for mypy. The types for Cython are in the .pxd files.
    "auto_pickle": False,
    "binding": False,
    "infer_types": True,
}
_FLAGS = ["-O1", "-g0"]  # -O2 takes much longer to compile, and gains little


class Hook(BuildHookInterface[Any]):
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        wanted, editable = os.environ.get(_LOADER["SWITCH"]), version == "editable"
        # With no GIL, Cython's attributes are not safe to read while another thread writes them, as Python's are.
        if wanted == "0" or (editable and wanted != "1") or sysconfig.get_config_var("Py_GIL_DISABLED"):
            return
        self._scratch = tempfile.TemporaryDirectory()
        try:
            made = compile_all(Path(self._scratch.name))
        except Exception as error:
            if wanted == "1":
                raise
            self.app.display_warning(f"mpqueue is not compiled, and runs as pure Python: {error}")
            return
        if editable:
            # One whose `.pxd` is gone would hide its source, and a running program may have the others mapped.
            for old in _HERE.glob(f"*/*{EXTENSION_SUFFIXES[0]}"):
                old.unlink()
            shutil.copytree(made, _HERE, dirs_exist_ok=True, copy_function=shutil.move)
        else:
            build_data.update(pure_python=False, infer_tag=True)
            build_data["force_include"][str(made)] = f"{_PACKAGE.name}/{_HERE.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            self._scratch.cleanup()


def compile_all(scratch: Path) -> Path:
    """Returns a folder of what belongs beside this file."""
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    declarations = sorted(_PACKAGE.rglob("*.pxd"), key=lambda each: -each.with_suffix(".py").stat().st_size)
    extensions, sources = [], list[str]()
    for declaration in declarations:
        files = [
            each for suffix in (".pxd", ".py", ".pyx") if (each := declaration.with_suffix(suffix)).exists()
        ]
        name = ".".join(declaration.with_suffix("").relative_to(_PACKAGE.parent).parts)
        extensions.append(Extension(name, [os.path.relpath(files[-1])], extra_compile_args=_FLAGS))
        sources += [str(each.relative_to(_PACKAGE)) for each in files]
    stamp = "\n".join([_LOADER["checksum"](sources), *sources])
    cores = min(os.cpu_count() or 1, len(extensions))
    modules = cythonize(  # type: ignore[no-untyped-call]
        extensions, nthreads=cores, build_dir=str(scratch), quiet=True, compiler_directives=_DIRECTIVES
    )
    command: Any = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
    command.build_lib, command.build_temp = str(scratch / "lib"), str(scratch / "objects")
    command.parallel = cores
    command.ensure_finalized()
    command.run()
    made = scratch / "lib" / _PACKAGE.name
    (made / _LOADER["STAMP"]).write_text(stamp, encoding="utf-8")
    return made
