"""What lies behind `torch.tpu.offline`."""
