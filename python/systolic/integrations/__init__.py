"""What frameworks need to run on the device. Each module imports its framework, so this package imports none."""
