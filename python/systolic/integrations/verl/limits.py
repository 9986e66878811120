"""Settings that cannot work on the device. They are refused together, before Ray starts."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf  # type: ignore[import-not-found]
from verl.trainer.ppo.utils import need_critic, need_reference_policy

_ROLLOUT = "actor_rollout_ref.rollout"
_MODEL = "actor_rollout_ref.model"


def check_config(config: Any) -> None:
    """Raises ValueError, with the overrides that would mend it."""
    if problems := [*_of_arrangement(config), *_of_training(config), *_of_rollouts(config)]:
        lines = "".join(f"\n  {fix}    ({reason})" for fix, reason in problems)
        raise ValueError(f'VeRL cannot run on "tpu" with these settings. Give it:{lines}')


def _unmet(config: Any, reason: str, values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if (OmegaConf.select(config, key) or None) != (value or None):
            yield f"{key}={'null' if value is None else value}", reason


def _of_arrangement(config: Any) -> Iterator[tuple[str, str]]:
    reason = "one process owns a chip, so vLLM cannot share the trainer's"
    separate = {"trainer.use_v1": True, "trainer.v1.trainer_mode": "separate_async"}
    yield from _unmet(config, reason, separate | {"actor_rollout_ref.hybrid_engine": False})
    rollout, judge = config.actor_rollout_ref.rollout, config.reward.reward_model
    if rollout.nnodes < 1:
        yield f"{_ROLLOUT}.nnodes=1", reason
    if judge.enable and not judge.enable_resource_pool:
        yield "reward.reward_model.enable_resource_pool=True", reason
    yield from _unmet(config, "the ranks of a slice must be on one host", {"trainer.nnodes": 1})
    if rollout.n_gpus_per_node % rollout.tensor_model_parallel_size:
        yield (
            f"{_ROLLOUT}.tensor_model_parallel_size=1",
            f"it must divide {_ROLLOUT}.n_gpus_per_node, which is {rollout.n_gpus_per_node}",
        )
    yield from _unmet(config, "weights pass through the hosts", {f"{_ROLLOUT}.checkpoint_engine.backend": "gloo"})


def _of_training(config: Any) -> Iterator[tuple[str, str]]:
    for role in ("actor", "ref") if need_reference_policy(config) else ("actor",):
        prefix = f"actor_rollout_ref.{role}"
        # The reference follows the actor's, unless it was given its own.
        if role == "actor" or config.actor_rollout_ref.ref.strategy != config.actor_rollout_ref.actor.strategy:
            yield from _unmet(config, "the device's engine is FSDP2", {f"{prefix}.strategy": "fsdp2"})
        for key in ("ulysses_sequence_parallel_size", "fsdp_config.ulysses_sequence_parallel_size"):
            if OmegaConf.select(config, f"{prefix}.{key}") not in (None, 1):
                yield f"{prefix}.{key}=1", "Ulysses needs FlashAttention"
    if need_critic(config):
        yield "algorithm.adv_estimator=grpo critic.enable=False", "there is no engine for a critic"
    kernels = {f"{_MODEL}.use_fused_kernels": False, f"{_MODEL}.use_liger": False}
    yield from _unmet(config, "those are a GPU's kernels", kernels)
    yield from _unmet(config, "the engine has no teachers", {"distillation.enabled": False})
    model = config.actor_rollout_ref.model
    if model.lora_rank > 0 or model.lora.rank > 0 or model.lora_adapter_path:
        yield from _unmet(config, "vLLM is sent whole weights", {f"{_MODEL}.lora.merge": True})


def _of_rollouts(config: Any) -> Iterator[tuple[str, str]]:
    def unmet(reason: str, values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
        return _unmet(config, reason, {f"{_ROLLOUT}.{key}": value for key, value in values.items()})

    yield from unmet("only vLLM takes weights from the trainer", {"name": "vllm"})
    whole = {"data_parallel_size": 1, "pipeline_model_parallel_size": 1, "disaggregation.enabled": False}
    yield from unmet("each replica is one engine; more chips give more replicas", whole)
    yield from unmet("weights arrive unquantized", {"quantization": None, "qat.enable": False})
    yield from unmet("the vLLM plugin lacks it", {"full_determinism": False, "enable_rollout_routing_replay": False})
    yield from _unmet(config, "a draft would keep its first weights", {f"{_MODEL}.mtp.enable_rollout": False})
