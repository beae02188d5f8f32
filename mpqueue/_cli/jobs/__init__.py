"""Running shell jobs and printing their output. `process.py` and `capture.py` run in workers."""
