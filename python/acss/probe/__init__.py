"""Evaluates the closure again, so that it sees the same function and leaves no trace.

`prober.py` is the way in. docs/architecture.md describes how the parts fit together.
"""
