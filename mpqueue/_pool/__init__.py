"""What runs in the caller. `ledger.py` has the drawing of a job's way."""
