"""The process that owns a device: it loads the model, sizes the KV cache, and hands steps to the runner."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel, get_pp_group
from vllm.logger import init_logger
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from systolic import tpu
from systolic._runtime import startup
from systolic.integrations.vllm import caches, parallel, versions, weights
from systolic.integrations.vllm.features import FeatureCalls, Features
from systolic.integrations.vllm.kv_transfer.transfers import Transfers
from systolic.integrations.vllm.launcher import MOST_LOGIT_ROWS
from systolic.integrations.vllm.model import PagedModel
from systolic.integrations.vllm.pipeline import EarlierStageRunner, Stage
from systolic.integrations.vllm.runner import Runner

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.systolic")

# The host's memory is not the server's alone.
_HOST_CACHE_BYTES = 2 << 30
_LIVE_COPIES_OF_LOGITS = 6


class Worker(FeatureCalls, WorkerBase):
    runner: Runner
    _transfers: Transfers | None = None

    def init_device(self) -> None:
        parallel.join(self.vllm_config, self.rank, self.local_rank, self.distributed_init_method, logger)
        self.device = torch.device("tpu", 0)
        torch.manual_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.load_config.load_format = "dummy"
        with self._leaving_on_failure():
            self._model = weights.load_model(self.vllm_config)
            self.features = Features(self.vllm_config, self._model)

    def get_model(self) -> torch.nn.Module:
        return self._model

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        with self._leaving_on_failure():
            plans = caches.plans(self.vllm_config)
        if not self.vllm_config.kv_transfer_config:
            return plans
        # vLLM frees the pages behind a sliding window, but a decoder resumes earlier than its prefill server ended.
        return {name: versions.plan_keeping_all_pages(versions.spec_in(plan)) for name, plan in plans.items()}

    # Its name in vLLM 0.32.
    get_kv_cache_spec = get_kv_cache_layer_configs

    def determine_available_memory(self) -> int:
        """The bytes for the KV cache."""
        if self.cache_config.kv_cache_memory_bytes:
            return int(self.cache_config.kv_cache_memory_bytes)
        free, total = tpu.mem_get_info()
        logits = _LIVE_COPIES_OF_LOGITS * MOST_LOGIT_ROWS * self.vocab_size * torch.float32.itemsize
        available = int(free - total * (1 - versions.memory_utilization(self.cache_config)) - logits)
        if startup.platform().is_accelerator:
            return available
        page_bytes = sum(spec.page_size_bytes for spec in caches.specs(self.vllm_config).values())
        request_bytes = page_bytes * (math.ceil(self.model_config.max_model_len / self.cache_config.block_size) + 1)
        wanted = min(request_bytes * self.scheduler_config.max_num_seqs, _HOST_CACHE_BYTES)
        return int(min(available, max(wanted, request_bytes)))

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        cache = caches.PagedCaches(self.vllm_config, kv_cache_config, self._model)
        stage = [Stage(self.vllm_config, self._model)] if get_pp_group().world_size > 1 else []
        model = PagedModel(self.vllm_config, self._model, cache, [*self.features.extensions, *stage])
        runner_class = Runner if get_pp_group().is_last_rank else EarlierStageRunner
        self.runner = runner_class(self.vllm_config, model, cache.page_size, self.features.drafter(kv_cache_config))
        if self.vllm_config.kv_transfer_config:
            self._transfers = Transfers(self.vllm_config, cache, self.rank)

    def get_kv_connector_handshake_metadata(self) -> object:
        return self._transfers and self._transfers.address()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        logger.info("Compiling steps of %s tokens, for the %s runtime", self.runner.token_buckets, tpu.runtime())
        start = time.perf_counter()
        with set_current_vllm_config(self.vllm_config), self._in_step():
            if self._transfers:
                self._transfers.pages.warm_up()
            self.runner.warm_up()
        return CompilationTimes(language_model=time.perf_counter() - start, encoder=0.0)

    def execute_model(self, scheduler_output: Any) -> ModelRunnerOutput | None:
        """None asks for `sample_tokens`. In between, the engine works out the grammars' masks."""
        with self._in_step():
            if self._transfers:
                self._transfers.step(scheduler_output.kv_connector_metadata)
            self.runner.launch(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else self._reported(EMPTY_MODEL_RUNNER_OUTPUT)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._in_step():
            return self._reported(self.runner.sample(grammar_output))

    def execute_dummy_batch(self) -> None:
        """vLLM has an idle replica call this while others run experts. Ours share none."""

    def probe_forward(self) -> None:
        """For /health_generate. It raises unless the device can take a step."""
        with self._in_step():
            self.runner.launcher.step([], self.runner.token_buckets[0])
            torch.accelerator.synchronize()

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """vLLM shuts down no worker whose model was refused, so this process's next engine would inherit its groups."""
        try:
            yield
        except Exception:
            if self.parallel_config.world_size == 1:
                self.shutdown()
            raise

    def _in_step(self) -> contextlib.AbstractContextManager[None]:
        return parallel.ending_on_failure(self.parallel_config, logger)

    def _reported(self, output: Any) -> Any:
        return self._transfers.with_report(output) if self._transfers else output

    def device_stats(self) -> dict[str, float]:
        """`torch.tpu.stats()` and bytes of memory, for `collective_rpc("device_stats")`."""
        return tpu.stats() | {
            "memory_allocated": tpu.memory_allocated(),
            "max_memory_allocated": tpu.max_memory_allocated(),
            "kv_cache_bytes": sum(cache.nbytes for cache in self.runner.model.caches),
        }

    def shutdown(self) -> None:
        if self._transfers:
            self._transfers.close()
        destroy_model_parallel()
        destroy_distributed_environment()
