"""Reinforcement learning. `make integration-rl` runs these."""
