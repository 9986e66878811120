"""vLLM with images. `make integration-vllm_vision` runs these.

They have an environment of their own, since Transformers imports torchvision wherever it is installed, and beside a CPU
build of torch that needs a sitecustomize.py in each process.
"""

import os
import runpy
from pathlib import Path

_STARTUP = Path(__file__).parents[1] / "sglang/startup"
os.environ["PYTHONPATH"] += f"{os.pathsep}{_STARTUP}"
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
