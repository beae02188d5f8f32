"""The script that takes one sample: it reads a pickled call from stdin, and prints the result as JSON.

Each sample has a process of its own, because an open pool leaves threads and memory that would slow the next.
"""

import json
import pickle
import sys

if __name__ == "__main__":
    print(json.dumps(pickle.load(sys.stdin.buffer)()))
