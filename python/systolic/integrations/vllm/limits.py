"""What the plugin does not do. Each of these would otherwise be ignored, or fail far from its cause."""

from collections.abc import Mapping
from typing import Any

from systolic.integrations._attention import FLOAT8_CACHES
from systolic.integrations.vllm import quantization, versions
from systolic.integrations.vllm.kv_transfer.settings import CONNECTOR, Settings

_OTHER_MODEL = "serve another model"


def refusal(feature: str, fix: str = _OTHER_MODEL) -> ValueError:
    return ValueError(f"Systolic's vLLM plugin does not support {feature}; {fix}")


def refuse(features: Mapping[tuple[str, str], object]) -> None:
    """Raises for the first (feature, fix) whose value is true."""
    for (feature, fix), is_wanted in features.items():
        if is_wanted:
            raise refusal(feature, fix)


def check_config(config: Any) -> None:
    if config.model_config is not None:
        _check_model(config.model_config)
        quantization.scheme_for(config)
        _check_parallelism(config)
    parallel, cache, offload = config.parallel_config, config.cache_config, config.offload_config
    refuse(
        {
            ("context parallelism", "use --tensor-parallel-size alone"): (
                parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
            ),
            ("watermarks", "leave out --watermark-config"): config.watermark_config,
            ("offloading the KV cache", "leave out --kv-offloading-size"): cache.kv_offloading_size,
            ("offloading weights", "use --tensor-parallel-size"): (
                offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
            ),
            ("weight transfer engines", "leave out --weight-transfer-config"): config.weight_transfer_config,
            ("auxiliary outputs", "leave out --aux-output-config"): config.aux_output_config.enabled,
            (f"a KV cache of {cache.cache_dtype}", "give --kv-cache-dtype auto, fp8 or fp8_e5m2"): (
                cache.cache_dtype not in ("auto", *FLOAT8_CACHES)
            ),
            ("balancing experts", "leave out --enable-eplb"): parallel.enable_eplb,
            ("a choice of kernels for experts", "leave out --moe-backend"): config.kernel_config.moe_backend != "auto",
            ("prefix hits within a block", "leave out --prefix-match-unit"): cache.prefix_match_unit,
            ("fast prefill for shared caches", "leave out --kv-sharing-fast-prefill"): cache.kv_sharing_fast_prefill,
            ("sampling divided among the ranks", "leave out --enable-batch-sharded-sampling"): (
                parallel.enable_batch_sharded_sampling
            ),
            ("overlapping microbatches", "leave out --enable-dbo and --ubatch-size"): parallel.use_ubatching,
            ("recovery from faults", "leave out --enable-fault-tolerance"): parallel.enable_fault_tolerance,
            **versions.own_limits(config),
        }
    )


def _check_model(model: Any) -> None:
    refuse(
        {
            ("encoder-decoder models", _OTHER_MODEL): model.is_encoder_decoder,
            ("diffusion models", _OTHER_MODEL): model.is_diffusion,
            ("state-space layers", _OTHER_MODEL): model.is_attention_free or model.is_hybrid,
            ("embeddings as prompts", "leave out --enable-prompt-embeds"): model.enable_prompt_embeds,
            ("custom logits processors", "leave out --logits-processors"): model.logits_processors,
            ("sampling masks", "leave out --return-sampling-mask"): model.return_sampling_mask,
            ("trace replay", "leave out --enable-trace-replay"): model.enable_trace_replay,
        }
    )


def _check_parallelism(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    executor = parallel.distributed_executor_backend
    if parallel.pipeline_parallel_size > 1:
        fix = "use --tensor-parallel-size"
        refuse(
            {
                ("speculative decoding in a pipeline", fix): config.speculative_config,
                (f"{model.runner_type} models in a pipeline", fix): model.runner_type != "generate",
                ("multimodal models in a pipeline", fix): model.is_multimodal_model,
                ("an external launcher for a pipeline", fix): executor == "external_launcher",
            }
        )
    if parallel.data_parallel_size > 1:
        fix = "start a server for each replica"
        refuse(
            {
                (f"replicas with the executor {executor}", fix): executor in ("ray", "external_launcher", "uni"),
                ("replicas under Ray", fix): parallel.data_parallel_backend == "ray",
                ("several replicas that each span hosts", fix): parallel.nnodes_within_dp > 1,
                ("an API server with no replica on its host", "give --data-parallel-size-local 1 or more"): (
                    parallel.data_parallel_size_local == 0
                ),
                ("dividing experts among replicas", "use --tensor-parallel-size with --enable-expert-parallel"): (
                    parallel.enable_expert_parallel
                ),
            }
        )


def check_connector(config: Any) -> None:
    name, fix = config.kv_transfer_config.kv_connector, "leave out one or the other"
    speculation, model = config.speculative_config, config.model_config
    refuse(
        {
            (f"the KV connector {name}", f'give "kv_connector": "{CONNECTOR}"'): name != CONNECTOR,
            ("a KV connector with a draft model", fix): speculation and speculation.method != "ngram",
            ("a KV connector with a model that generates no text", fix): model and model.runner_type != "generate",
            ("a KV connector with a multimodal model", fix): model and model.is_multimodal_model,
            ("a KV connector with an external launcher", fix): (
                config.parallel_config.distributed_executor_backend == "external_launcher"
            ),
        }
    )
    Settings.of(config)


def check_attention_choice(selected_backend: Any, wanted: Any) -> None:
    refuse(
        {
            ("a choice of attention backend", "leave out --attention-backend"): selected_backend is not None,
            ("this model's own latent attention", "set VLLM_MLA_DISABLE=1"): wanted.use_mla,
            ("sparse attention", _OTHER_MODEL): wanted.use_sparse or wanted.use_rswa,
            ("attention that is not causal", _OTHER_MODEL): (
                wanted.attn_type not in ("decoder", "encoder_only") or wanted.use_non_causal or wanted.use_mm_prefix
            ),
            ("batch invariance", "unset VLLM_BATCH_INVARIANT"): wanted.use_batch_invariant,
        }
    )


def check_attention_layer(alibi_slopes: object, extras: Mapping[str, object]) -> None:
    if given := [name for name, value in {"alibi_slopes": alibi_slopes, **extras}.items() if value is not None]:
        raise refusal(f"attention with {' and '.join(given)}")


def check_request(params: Any) -> None:
    """Raises what the server answers with status 400."""
    from vllm.exceptions import VLLMValidationError

    if getattr(params, "thinking_token_budget", None) is not None:
        raise VLLMValidationError(str(refusal("thinking_token_budget", "use max_tokens")))
    if getattr(params, "prompt_logprob_token_ids", None) is not None:
        raise VLLMValidationError(str(refusal("prompt_logprob_token_ids", "use prompt_logprobs")))
    # vLLM's scheduler would end on anything else.
    if not isinstance((getattr(params, "extra_args", None) or {}).get("kv_transfer_params", {}), dict | None):
        raise VLLMValidationError("kv_transfer_params must be an object, such as the one in a prefill server's answer")
