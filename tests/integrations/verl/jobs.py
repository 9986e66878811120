"""Runs VeRL's own command on the task, with as few processes as it can have."""

import json
from pathlib import Path

import ray
import torch
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from tests.integrations.ray.cluster import run_privately
from tests.integrations.verl import task
from tests.ranks import assert_passed

SAVE_EVERY = 4
# What any job on the device needs.
REQUIRED = {
    "trainer.v1.trainer_mode": "separate_async",
    "actor_rollout_ref.hybrid_engine": False,
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "actor_rollout_ref.rollout.name": "vllm",
    "actor_rollout_ref.rollout.nnodes": 1,
    "actor_rollout_ref.rollout.checkpoint_engine.backend": "gloo",
    "algorithm.adv_estimator": "grpo",
}
_ACTOR = {
    "optim.lr": 0.01,
    "ppo_mini_batch_size": 16,
    "ppo_micro_batch_size_per_gpu": 32,
    "fsdp_config.mixed_precision.param_dtype": "fp32",
}
_ROLLOUT = {
    "n_gpus_per_node": 1,
    "tensor_model_parallel_size": 1,
    "n": 4,
    "temperature": 0.8,
    "dtype": "float32",
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
    "log_prob_micro_batch_size_per_gpu": 32,
    "agent.num_workers": 1,
    # Or else the cache would fill half of a chip's memory, which for a stand-in is the host's.
    "engine_kwargs.vllm.kv_cache_memory_bytes": 1 << 20,
    "engine_kwargs.vllm.compilation_config.compile_sizes": "[32]",
}


def settings(folder):
    return {
        **REQUIRED,
        **{f"actor_rollout_ref.actor.{key}": value for key, value in _ACTOR.items()},
        **{f"actor_rollout_ref.rollout.{key}": value for key, value in _ROLLOUT.items()},
        "actor_rollout_ref.model.path": folder / "model",
        "data.train_files": folder / "prompts.jsonl",
        "data.val_files": folder / "prompts.jsonl",
        "data.train_batch_size": 16,
        "data.max_prompt_length": 4,
        "data.max_response_length": task.RESPONSE_LENGTH,
        "data.dataloader_num_workers": 0,
        "data.seed": 0,
        "reward.custom_reward_function.path": task.__file__,
        "reward.num_workers": 1,
        # Each step's responses then come from the weights that it trains.
        "trainer.v1.separate_async.num_warmup_batches": 0,
        "trainer.v1.separate_async.parameter_sync_step": 1,
        "trainer.n_gpus_per_node": 2,
        "trainer.logger": "[console,file]",
        "trainer.val_before_train": False,
        "trainer.save_freq": SAVE_EVERY,
        "trainer.default_local_dir": folder / "checkpoints",
        "trainer.checkpoint_callback_class": f"{__name__}.RecordStats",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }


def overrides(values):
    return [f"++{key}={value}" for key, value in values.items()]


def train(folder, changes, **variables):
    """Returns the metrics of each step, by its number."""
    cluster = {"address": "local", "num_cpus": 24, "resources.TPU": 4, "include_dashboard": False}
    cluster["object_store_memory"] = 100 << 20
    values = settings(folder) | {f"ray_kwargs.ray_init.{key}": value for key, value in cluster.items()} | changes
    log = folder / "metrics.jsonl"
    variables = {
        "VERL_FILE_LOGGER_PATH": log,
        "VLLM_ENGINE_READY_TIMEOUT_S": 1800,
        "HF_HUB_OFFLINE": 1,
        "HF_DATASETS_OFFLINE": 1,
        # Or else Ray starts a worker for each of the CPUs that it was told of.
        "RAY_enable_worker_prestart": 0,
        "RAY_prestart_worker_first_driver": 0,
        **variables,
    }
    arguments = ["-m", "verl.trainer.main_ppo", *overrides(values), f"hydra.run.dir={folder}"]
    assert_passed(run_privately(arguments, variables, timeout=2400))
    return {row["step"]: row["data"] for row in map(json.loads, log.read_text().splitlines())}


def stats_at(folder, step):
    return json.loads((folder / f"checkpoints/global_step_{step}/stats.json").read_text())


def _stats_of(_worker):
    return torch.tpu.stats()


class RecordStats(CheckpointCallback):
    """Writes `torch.tpu.stats()` of each process that has a chip into the checkpoint."""

    def on_save(self, trainer, checkpoint_dir, **_):
        ranks = [worker.__ray_call__.remote(_stats_of) for worker in trainer.actor_rollout_wg.workers]
        servers = [server.device_stats.remote() for server in trainer.standalone_server_manager.server_handles]
        stats = {"trainer": ray.get(ranks), "vllm": [worker for server in ray.get(servers) for worker in server]}
        Path(checkpoint_dir, "stats.json").write_text(json.dumps(stats))
