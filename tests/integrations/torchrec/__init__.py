"""TorchRec and FBGEMM on the device. `make integration-torchrec` runs these."""
