"""Pipelines: a front end that passes values from one map to the next.

    source ─▶ arrivals ─▶ stage ─▶ stage ─▶ ... ─▶ finished items ─▶ reader
    its thread └───────────── the run's thread ─────────────────┘    the user's thread

A *stage* is a step on threads, or neighbouring steps that workers run as one job, which makes it a map.
"""
