"""Systolic makes "tpu" a PyTorch device.

`import torch` loads it, and its interface is `torch.tpu`. This package must stay importable without torch.
"""
