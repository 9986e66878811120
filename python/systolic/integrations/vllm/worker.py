"""The process that owns a device: it loads the model, sizes the KV cache, and hands steps to the runner."""

import datetime
import math
import os
import time
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.logger import init_logger
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from systolic import tpu
from systolic._runtime import startup
from systolic.integrations.vllm import caches, weights
from systolic.integrations.vllm.features import FeatureCalls, Features
from systolic.integrations.vllm.generation import Outcome
from systolic.integrations.vllm.launcher import MOST_LOGIT_ROWS
from systolic.integrations.vllm.model import PagedModel
from systolic.integrations.vllm.runner import Runner

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.systolic")

# The host's memory is not the server's alone.
_HOST_CACHE_BYTES = 2 << 30
_LIVE_COPIES_OF_LOGITS = 6


class Worker(FeatureCalls, WorkerBase):
    runner: Runner

    def init_device(self) -> None:
        parallel = self.parallel_config
        if parallel.world_size > 1:
            # The runtime takes its chip and its place in the slice from what torchrun would have set.
            os.environ.update(
                RANK=str(self.rank),
                LOCAL_RANK=str(self.local_rank),
                WORLD_SIZE=str(parallel.world_size),
                LOCAL_WORLD_SIZE=str(parallel.local_world_size),
            )
        tpu.init()
        self.device = torch.device("tpu", 0)
        seconds = parallel.distributed_timeout_seconds
        timeout = None if seconds is None else datetime.timedelta(seconds=seconds)
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "tpu_dist", timeout
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        torch.manual_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.load_config.load_format = "dummy"
        self._model = weights.load_model(self.vllm_config)
        self.features = Features(self.vllm_config, self._model)

    def get_model(self) -> torch.nn.Module:
        return self._model

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return caches.specs(self.vllm_config)

    def determine_available_memory(self) -> int:
        """The bytes for the KV cache."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        free, total = tpu.mem_get_info()
        logits = _LIVE_COPIES_OF_LOGITS * MOST_LOGIT_ROWS * self.vocab_size * torch.float32.itemsize
        available = int(free - total * (1 - self.cache_config.gpu_memory_utilization) - logits)
        if startup.platform().is_accelerator:
            return available
        page_bytes = sum(spec.page_size_bytes for spec in self.get_kv_cache_spec().values())
        request_bytes = page_bytes * (math.ceil(self.model_config.max_model_len / self.cache_config.block_size) + 1)
        wanted = min(request_bytes * self.scheduler_config.max_num_seqs, _HOST_CACHE_BYTES)
        return int(min(available, max(wanted, request_bytes)))

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        cache = caches.PagedCaches(self.vllm_config, kv_cache_config, self._model)
        model = PagedModel(self.vllm_config, self._model, cache, self.features.extensions)
        self.runner = Runner(self.vllm_config, model, cache.page_size, self.features.drafter(kv_cache_config))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        logger.info("Compiling steps of %s tokens, for the %s runtime", self.runner.token_buckets, tpu.runtime())
        start = time.perf_counter()
        with set_current_vllm_config(self.vllm_config):
            self.runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    def execute_model(self, scheduler_output: Any) -> ModelRunnerOutput | None:
        """None asks for `sample_tokens`. In between, the engine works out the grammars' masks."""
        self.runner.launch(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput | Outcome:
        return self.runner.sample(grammar_output)

    def device_stats(self) -> dict[str, float]:
        """`torch.tpu.stats()` and bytes of memory, for `collective_rpc("device_stats")`."""
        return tpu.stats() | {
            "memory_allocated": tpu.memory_allocated(),
            "max_memory_allocated": tpu.max_memory_allocated(),
            "kv_cache_bytes": sum(cache.nbytes for cache in self.runner.model.caches),
        }

    def shutdown(self) -> None:
        destroy_model_parallel()
        destroy_distributed_environment()
