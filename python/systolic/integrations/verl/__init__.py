"""A plugin for VeRL, which finds it by an entry point: `python -m verl.trainer.main_ppo` then runs on the device.

One process owns a chip, so the trainer's ranks and vLLM's have chips of their own, and weights pass through the hosts.
"""
