"""Makes the checkpoints and the dumps of stores in this folder, with the last release that wrote format 1.

python -m tests.resume.format_1.dump    # in a clone that has the commit
"""

import shutil
import tempfile
from pathlib import Path

from tests.durable.format_1.dump import main

HERE = Path(__file__).parent

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), "1b9e407", HERE)
        for checkpoint in Path(temporary).glob("*.ckpt"):
            shutil.copyfile(checkpoint, HERE / checkpoint.name)
