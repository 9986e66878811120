"""The KV cache. Its keys and values are on the device, and SGLang's account of its pages is on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.utils import get_available_gpu_memory

from systolic._runtime import startup
from systolic.integrations._serving import upload
from systolic.integrations.sglang import limits

# The host's memory is not the server's alone.
_HOST_CACHE_BYTES = 2 << 30


def _create_buffer(pool: Any, shape: Sequence[int]) -> torch.Tensor:
    """It is [slots, heads, features], and has a storage of its own, so that it can be donated.

    It lies on the device in pages, as a step reads it. On the host a step would copy it to reshape it.
    """
    # Its store_dtype would have float8 held as bytes.
    pages = torch.zeros(shape, dtype=pool.dtype, device="cpu").unflatten(0, (-1, pool.page_size))
    return upload(pages).flatten(0, 1)


class DeviceCache(MHATokenToKVPool):
    def _create_buffers_normal(self) -> None:
        if self.kv_cache_layout != "nhd":
            raise limits.refusal(f"the cache layout {self.kv_cache_layout}", "unset SGLANG_USE_HND_KVCACHE")
        self.k_buffer, self.v_buffer = (
            [_create_buffer(self, shape) for _ in range(self.layer_num)] for shape in self._kv_buffer_shapes()
        )
        self.buffers_by_layer = list(zip(self.k_buffer, self.v_buffer, strict=True))


class DeviceLatentCache(MLATokenToKVPool):
    def _create_buffers(self) -> None:
        shapes = ((self.layer_buffer_rows(layer), 1, self.kv_cache_dim) for layer in range(self.layer_num))
        self.kv_buffer = [_create_buffer(self, shape) for shape in shapes]
        self.buffers_by_layer = [(each,) for each in self.kv_buffer]


def budget(configurator: Any, free_gib_before_loading: float) -> int:
    """The bytes for the cache, the same on every rank. SGLang would measure where its page tables are, on the host."""
    world, schedule = get_parallel().world_group, get_schedule()
    free_gib = get_available_gpu_memory(
        "tpu", configurator.gpu_id, distributed=world.world_size > 1, cpu_group=world.cpu_group
    )
    available = int((free_gib - free_gib_before_loading * (1 - schedule.mem_fraction_static)) * 2**30)
    if available <= 0:
        raise ValueError("The weights leave no memory for the KV cache; raise --mem-fraction-static or --tp-size")
    return (
        min(available, _HOST_CACHE_BYTES)
        if not startup.platform().is_accelerator and not schedule.max_total_tokens
        else available
    )
