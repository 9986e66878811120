"""Importing this package prepares the environment, which pytest and the sweep both need done before `import torch`."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# JAX starts libtpu whenever it is installed, and libtpu then asks the cloud's metadata server which machine it is on.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("TORCH_TPU_PLATFORM", "host")

# One cache for this run and its child processes, never the user's own.
if "SYSTOLIC_TEST_CACHE_DIR" not in os.environ:
    os.environ["SYSTOLIC_TEST_CACHE_DIR"] = tempfile.mkdtemp(prefix="systolic-tests-")
    atexit.register(shutil.rmtree, os.environ["SYSTOLIC_TEST_CACHE_DIR"], ignore_errors=True)
os.environ["TORCH_TPU_CACHE_DIR"] = os.environ["SYSTOLIC_TEST_CACHE_DIR"]
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(os.environ["SYSTOLIC_TEST_CACHE_DIR"], "torch"))

# Test this tree's build, even where several worktrees share an environment.
sys.path.insert(0, str(ROOT / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
