"""TorchRec and FBGEMM on the device. `make integration-torchrec` runs these."""

import os

from tests.ranks import QUICK_COMPILES

os.environ.update(QUICK_COMPILES)
