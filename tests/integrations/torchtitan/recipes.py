"""Recipes for TorchTitan 0.4's `--module`: its debug models, cut to their first layers, on the tests' corpus."""

import dataclasses
import os
from pathlib import Path

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

CORPUS = "SYSTOLIC_TEST_CORPUS"
"""The variable that names its folder."""


def _small(debug_model, attention, precision, length=64, **degrees):
    config = debug_model(length, parallelism=ParallelismConfig(**degrees), attn_backend=attention)
    del config.model.layers[2:]
    folder, packing = Path(os.environ[CORPUS]), config.dataloader.dataset
    files = {"data_files": str(folder / "documents/train.json")}
    source = dataclasses.replace(packing.dataset.source, load_dataset_kwargs=files)
    config.dataloader.dataset = dataclasses.replace(
        packing, dataset=dataclasses.replace(packing.dataset, source=source)
    )
    # The documents are shorter than C4's. A fixed count also keeps the shapes of all steps the same.
    config.dataloader.max_num_documents = 32 if attention == "varlen" else None
    config.hf_assets_path = str(folder / "tokenizer")
    config.training.steps, config.training.mixed_precision_param = 4, precision
    config.training.num_tokens_per_microbatch_per_dp_rank = 256
    config.checkpointer = CheckpointManager.Config(interval=2)
    config.comm.init_timeout_seconds = config.comm.train_timeout_seconds = 600
    return config


def llama():
    """As TorchTitan has it: varlen attention, bfloat16, and compiled regions."""
    return _small(llama3_debugmodel, "varlen", "bfloat16")


def one_step():
    config = llama()
    config.training.steps = 1
    return config


def tensor_parallel():
    return _small(llama3_debugmodel, "flex", "float32", tensor_parallel_degree=2)


def experts():
    """One dense layer, and one in which each token goes to three of eight experts."""
    config = _small(deepseek_v3_debugmodel, "varlen", "float32", expert_parallel_degree=2)
    config.activation_remat = FullActivationRematConfig()
    return config


def whole_context():
    return _small(llama3_debugmodel, "flex", "float32", 256)


def context_parallel():
    config = whole_context()
    config.parallelism.context_parallel_degree = 2
    gathering = ContextParallelTransform(inner_attention_map={FlexInnerAttention: AllGatherKVFlexInnerAttention})
    return apply_transforms(config, [gathering])


def simple_fsdp():
    """The Llama under the trainer that traces each step as one graph, with the gathers of its weights."""
    from torchtitan.experiments.graph_trainer.configs import to_graph_trainer_config
    from torchtitan.experiments.graph_trainer.llama3.model import GraphTrainerLlama3Model

    return to_graph_trainer_config(llama(), GraphTrainerLlama3Model.Config)
