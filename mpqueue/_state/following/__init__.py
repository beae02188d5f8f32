"""Keeping the workers' variables the same as the caller's. Only `mirror.py` runs in workers."""
