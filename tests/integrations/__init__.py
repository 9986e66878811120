"""Frameworks on the device. Each folder runs in an environment of its own: make integration-NAME."""
