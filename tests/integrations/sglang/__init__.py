"""SGLang's own server, with the plugin. `make integration-sglang` runs these, and downloads a small model."""

import importlib.util
import os
import runpy
from pathlib import Path

# Otherwise SGLang may look for its own address by way of a public one.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["SGLANG_CACHE_DIR"] = f"{os.environ['SYSTOLIC_TEST_CACHE_DIR']}/sglang"

# SGLang would import hundreds of other models at each start.
_MODELS = Path(importlib.util.find_spec("sglang").origin).with_name("srt") / "models"
_DENSE = {"llama", "mistral", "qwen3", "gemma2"}
_KEPT = {"registry", *_DENSE, "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "gpt_oss"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({each.stem for each in _MODELS.glob("*.py")} - _KEPT)

_STARTUP = Path(__file__).with_name("startup")
# A child process has run it already.
if str(_STARTUP) not in os.environ["PYTHONPATH"].split(os.pathsep):
    os.environ["PYTHONPATH"] += f"{os.pathsep}{_STARTUP}"
    runpy.run_path(str(_STARTUP / "sitecustomize.py"))
