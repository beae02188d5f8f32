"""It runs in the namespace of the application's script."""

import sys

if sys.argv[1:2] == ["--mpqueue-template"]:
    __import__("mpqueue._worker.template")._worker.template.run_fresh(int(sys.argv[2]))  # noqa: SLF001
vars(sys)["_mpqueue_hook"] = True
