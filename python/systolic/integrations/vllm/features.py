"""Sets up what a configuration asks for beyond generating text from text, and answers the engine's calls about it."""

from typing import Any

from systolic.integrations.vllm import drafts, pooling
from systolic.integrations.vllm.caches import PagedCaches
from systolic.integrations.vllm.images import Images
from systolic.integrations.vllm.launcher import Launcher
from systolic.integrations.vllm.lora import Adapters
from systolic.integrations.vllm.model import Extension, PagedModel
from systolic.integrations.vllm.runner import Runner


class Features:
    """It is made before the caches are sized, since adapters and a draft model take memory."""

    def __init__(self, config: Any, model: Any) -> None:
        self._config, options, speculation = config, config.model_config, config.speculative_config
        is_pooling = options.runner_type == "pooling"
        takes_images = options.is_multimodal_model and options.multimodal_config.get_limit_per_prompt("image")
        self.task = pooling.task_of(config, model) if is_pooling else "generate"
        self.adapters = Adapters(config, model) if config.lora_config else None
        self.images = Images(config, model) if takes_images else None
        token_types = pooling.TokenTypes() if is_pooling and pooling.TokenTypes.is_needed_by(model) else None
        self.extensions: list[Extension] = [each for each in (self.adapters, self.images, token_types) if each]
        has_draft_model = speculation and speculation.method == "draft_model"
        self.draft_model = drafts.load_draft_model(config) if has_draft_model else None

    def drafter(self, kv_cache_config: Any) -> drafts.Drafter | None:
        config = self._config
        if self.draft_model is None:
            return drafts.NgramDrafter(config.speculative_config) if config.speculative_config else None
        caches = PagedCaches(config, kv_cache_config, self.draft_model)
        launcher = Launcher(config, PagedModel(config, self.draft_model, caches), caches.page_size)
        return drafts.ModelDrafter(config, launcher)


class FeatureCalls:
    """Methods of the worker."""

    features: Features
    runner: Runner

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (self.features.task,)

    def take_draft_token_ids(self) -> Any:
        return self.runner.propose()

    def reset_encoder_cache(self) -> None:
        if self.features.images:
            self.features.images.embeddings.clear()

    def add_lora(self, lora_request: Any) -> bool:
        return bool(self._lora_manager().add_adapter(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self._lora_manager().remove_adapter(lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        return bool(self._lora_manager().pin_adapter(lora_id))

    def list_loras(self) -> set[int]:
        return set(self._lora_manager().list_adapters())

    def _lora_manager(self) -> Any:
        if not self.features.adapters:
            raise RuntimeError("LoRA is not enabled; give --enable-lora")
        return self.features.adapters.manager
