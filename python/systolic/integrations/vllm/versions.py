"""What differs between the releases of vLLM that the plugin serves.

vLLM imports the platform, and so this, while it imports itself. So its modules are imported where they are used.
"""

import os
from collections.abc import Iterator
from typing import Any

from vllm.version import __version__

_RELEASES = ("0.32", "0.36")
_RELEASE = ".".join(__version__.split(".")[:2])
if _RELEASE not in _RELEASES:
    raise RuntimeError(
        f"Systolic's vLLM plugin serves vLLM {' and '.join(_RELEASES)}, but this is {__version__}; install one of "
        "those, or set TORCH_TPU_PLATFORM=off to run vLLM without the plugin"
    )

IS_OLDER = _RELEASE == "0.32"


def choose_scheduler_messages() -> None:
    """The older one has a form of them for each of its two model runners."""
    if IS_OLDER:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")


def own_limits(config: Any) -> dict[tuple[str, str], object]:
    """For `limits.refuse`, the options that only this release has."""
    speculation = config.speculative_config
    if IS_OLDER:
        return {
            ("model runner V2", "unset VLLM_USE_V2_MODEL_RUNNER"): config.use_v2_model_runner,
            ("a draft model with another vocabulary", "choose one of the same family"): (
                speculation and speculation.use_heterogeneous_vocab
            ),
        }
    return {
        ("custom speculators", 'use the method "ngram" or "draft_model"'): speculation and speculation.custom_method,
        ("sharing weights between servers", "leave out --model-share-config"): config.model_share_config,
        ("specialized kernels for decoding", "leave out --monokernel"): config.kernel_config.monokernel,
        ("holding prefills", "leave out --enable-prefill-hold"): config.scheduler_config.enable_prefill_hold,
        ("checkpoints of the process", "leave out --checkpoint-prepare-on-startup"): (
            config.model_config and config.model_config.checkpoint_prepare_on_startup
        ),
        ("releasing the page cache", "leave out --release-weight-page-cache"): (
            config.load_config.release_weight_page_cache
        ),
    }


def memory_utilization(cache_config: Any) -> float:
    return float(cache_config.gpu_memory_utilization if IS_OLDER else cache_config.resolved_gpu_memory_utilization)


def masked_tokens(model_config: Any) -> list[int]:
    """Those that are never chosen."""
    return [] if IS_OLDER else model_config.masked_token_ids or []


def disabled_lora_modules(manager: Any) -> set[str]:
    """The newer one wraps the embeddings and the head only if it is asked to."""
    return set() if IS_OLDER else manager.disabled_embedding_modules


def embedding_indices(slots: Any, vocabulary: int) -> Any:
    """For an embedding's adapters, the older one takes the first row of each token's slot, and the newer the slot."""
    return slots * vocabulary if IS_OLDER else slots


def omitted_embedding_scale(embedding: Any) -> float:
    """An embedding of Transformers may scale its rows. The older one would not scale what an adapter adds to them."""
    return float(getattr(embedding, "embed_scale", 1)) if IS_OLDER else 1


def known_tokens(new_request: Any) -> list[int]:
    """The newer one sends a request that was preempted as a new one, with what it has generated."""
    return list(new_request.prompt_token_ids if IS_OLDER else new_request.prefill_token_ids)


def resumed(cached_requests: Any) -> Iterator[tuple[str, list[int] | None]]:
    """The older one sends it among the running ones, and its tokens unless it ran in the last step."""
    for name in cached_requests.resumed_req_ids if IS_OLDER else ():
        yield name, cached_requests.all_token_ids.get(name)


def grammar_rows(schedule: Any, grammar: Any, name: str) -> int:
    """A request has a mask for its next token and one for each draft. The newer one pads them all to the most."""
    if IS_OLDER:
        return 1 + len(schedule.scheduled_spec_decode_tokens.get(name, ()))
    return len(grammar.grammar_bitmask) // len(grammar.structured_output_request_ids)


def blank_output(names: list[str]) -> Any:
    """A ModelRunnerOutput for these requests."""
    from vllm.v1.outputs import ModelRunnerOutput

    if IS_OLDER:
        return ModelRunnerOutput(req_ids=names, req_id_to_index={name: index for index, name in enumerate(names)})
    return ModelRunnerOutput(req_ids=names)


# The engine asks for a plan of each layer's cache. In the older one that is a KVCacheSpec, whose class says which pages
# are kept. In the newer one it is a KVCacheLayerConfig, which has a spec and names a manager for that.


def cache_plan(layer: Any, config: Any) -> Any:
    return layer.get_kv_cache_spec(config) if IS_OLDER else layer.get_kv_cache_config(config)


def spec_in(plan: Any) -> Any:
    return plan if IS_OLDER else plan.spec


def plan_keeping_all_pages(spec: Any) -> Any:
    if IS_OLDER:
        from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec, replace_as

        is_windowed = isinstance(spec, SlidingWindowSpec)
        return replace_as(spec, FullAttentionSpec, drop=("extra_retained_tokens",)) if is_windowed else spec
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    return FullAttentionManager.layer_config(spec)
