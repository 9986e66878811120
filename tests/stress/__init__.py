"""Faults, threads, signals and long runs. The tests are brief; `python -m tests.stress` runs the same at length."""
