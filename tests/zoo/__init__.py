"""Compares every architecture of Transformers, shrunken, with the CPU: `python -m tests.zoo --help`."""
