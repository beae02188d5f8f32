"""A hook that PyInstaller finds through an entry point, and puts into each application that uses a pool.

There `sys.executable` is the application. The hook runs before its script, and lets it serve as a fresh template.
"""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
