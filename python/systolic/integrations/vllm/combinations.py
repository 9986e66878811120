"""Which forms of LoRA, speculation, pooling and images work, and together with what. The API server checks this too."""

from typing import Any

from vllm.logger import init_logger

from systolic.integrations.vllm.limits import refusal, refuse

logger = init_logger("vllm.systolic")

_VISION_MODELS = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
_MERGE = "merge the adapter into the weights"


def apply_defaults(config: Any) -> None:
    model, scheduler = config.model_config, config.scheduler_config
    if model is None:
        return
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    # vLLM has already replaced its default, so a choice cannot be told from that. The answers are the same either way.
    if scheduler.async_scheduling and (config.speculative_config or model.runner_type == "pooling" or is_pipeline):
        logger.info("Scheduling is not asynchronous with speculation, pooling or a pipeline")
        scheduler.async_scheduling = False
    attention, layers = config.attention_config, model.model_arch_config
    # For heads of several sizes, as Gemma 4 has, vLLM has chosen Triton's attention. Ours takes any size.
    if attention.backend and attention.backend.name == "TRITON_ATTN":
        sizes = {layers[index].head_size for index in range(layers.total_num_hidden_layers)}
        attention.backend = None if len(sizes) > 1 else attention.backend
    if model.is_multimodal_model:
        # vLLM imports the platform while it imports this.
        from vllm.config.multimodal import VideoDummyOptions

        model.multimodal_config.limit_per_prompt.setdefault("video", VideoDummyOptions(count=0))
        scheduler.scheduler_cls = scheduler.scheduler_cls or "systolic.integrations.vllm.scheduler.keeping_pixels"


def check(config: Any) -> None:
    if config.model_config is None:
        return
    if config.lora_config:
        _check_lora(config.lora_config, config)
    if config.speculative_config:
        _check_speculation(config.speculative_config, config)
    if config.model_config.is_multimodal_model or config.model_config.uses_mrope:
        _check_images(config.model_config, config)


def _check_lora(lora: Any, config: Any) -> None:
    refuse(
        {
            ("fully sharded LoRA", "leave out --fully-sharded-loras"): lora.fully_sharded_loras,
            ("LoRA on a vision tower", _MERGE): lora.enable_tower_connector_lora,
            ("LoRA for pooling models", _MERGE): config.model_config.runner_type == "pooling",
            # vLLM 0.32 does not count the adapters of requests that are in another stage, and admits too many.
            ("LoRA in a pipeline", "use --tensor-parallel-size"): config.parallel_config.pipeline_parallel_size > 1,
        }
    )


def _check_speculation(speculation: Any, config: Any) -> None:
    refuse(
        {
            (f"speculation by {speculation.method}", 'use the method "ngram" or "draft_model"'): (
                speculation.method not in ("ngram", "draft_model")
            ),
            ("speculation for pooling models", "leave out --speculative-config"): (
                config.model_config.runner_type == "pooling"
            ),
            (f"{speculation.rejection_sample_method} rejection", "leave out rejection_sample_method"): (
                speculation.rejection_sample_method != "standard"
            ),
        }
    )
    if speculation.method != "draft_model":
        return
    draft, parallel = speculation.draft_model_config, config.parallel_config
    refuse(
        {
            ("a draft model with another vocabulary", "choose one of the same family"): (
                draft.get_vocab_size() != config.model_config.get_vocab_size()
            ),
            ("a draft model on fewer devices", "leave out draft_tensor_parallel_size"): (
                speculation.draft_parallel_config.tensor_parallel_size != parallel.tensor_parallel_size
            ),
            ("a draft model with experts under data parallelism", "choose a dense one"): (
                draft.is_moe and parallel.data_parallel_size > 1
            ),
            ("a multimodal draft model", "choose one for text"): draft.is_multimodal_model,
            ("parallel drafting", "leave out parallel_drafting"): speculation.parallel_drafting,
            ("random drafts", "leave out draft_sample_method"): speculation.draft_sample_method != "greedy",
            ("a draft cache of its own dtype", "leave out its kv_cache_dtype"): speculation.kv_cache_dtype,
        }
    )


def _check_images(model: Any, config: Any) -> None:
    if model.architecture not in _VISION_MODELS:
        raise refusal(f"the multimodal model {model.architecture}", "serve Qwen2-VL or Qwen2.5-VL")
    options = model.multimodal_config
    refuse(
        {
            ("videos", "leave them out of --limit-mm-per-prompt"): options.get_limit_per_prompt("video"),
            ("pooling with images", "serve it to generate text"): model.runner_type == "pooling",
            ("pruning videos", "leave out --video-pruning-rate"): options.video_pruning_rate,
            ("embeddings in place of images", "leave out --enable-mm-embeds"): options.enable_mm_embeds,
            ("separate encoders", "leave out --mm-encoder-only and --ec-transfer-config"): (
                options.mm_encoder_only or config.ec_transfer_config
            ),
        }
    )
