"""SGLang's own server, with the plugin. `make integration-sglang` runs these, and downloads a small model."""

import os
import runpy
from pathlib import Path

# Otherwise SGLang may look for its own address by way of a public one.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["SGLANG_CACHE_DIR"] = f"{os.environ['SYSTOLIC_TEST_CACHE_DIR']}/sglang"

_STARTUP = Path(__file__).with_name("startup")
os.environ["PYTHONPATH"] += f"{os.pathsep}{_STARTUP}"
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
