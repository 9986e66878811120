"""Compares the device with the CPU on PyTorch's OpInfo databases. See docs/testing.md."""
