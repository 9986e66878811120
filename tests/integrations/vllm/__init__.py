"""vLLM's own server and engine, with the plugin. `make integration-vllm` runs these, and downloads a small model."""

import os

from benchmarks.vllm_server import LOCAL_ONLY

os.environ.update(LOCAL_ONLY, VLLM_CACHE_ROOT=f"{os.environ['SYSTOLIC_TEST_CACHE_DIR']}/vllm")
