"""A recipe's model, data and optimizer in a plain loop on the CPU, as reference.py has for TorchTitan 0.3."""

import types
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask
from torchtitan.models.common.attention import attention

from tests.integrations.torchtitan import dense

_ONE_PROCESS = types.SimpleNamespace(get_optional_mesh=lambda _: None, ep_enabled=False)


def _varlen(query, key, value, query_starts, key_starts, *_longest, scale, window_size, **_tuning):
    mask = dense.visible(query_starts.tolist(), key_starts.tolist(), (len(query), len(key)), window_size)
    return dense.attend(query, key, value, mask, scale)[0]


def _flex(query, key, value, *, block_mask, scale, enable_gqa, **_tuning):
    mask = create_mask(block_mask.mask_mod, 1, 1, query.shape[2], key.shape[2], "cpu")
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa), None


def _microbatches(config, data_ranks):
    """For each step, those of all the ranks."""
    shared = {
        "dp_world_size": data_ranks,
        "tokenizer": config.tokenizer.build(tokenizer_path=config.hf_assets_path),
        "max_context_length": config.training.max_context_length,
        "num_tokens_per_microbatch": config.training.num_tokens_per_microbatch_per_dp_rank,
    }
    loaders = [config.dataloader.build(dp_rank=rank, **shared) for rank in range(data_ranks)]
    steps = [parts for _, *parts in zip(range(config.training.steps), *loaders, strict=False)]
    for loader in loaders:
        loader.close()
    return steps


def _loss(model, microbatch, token_count, routed_count):
    given = microbatch.to_input_dict("cpu")
    positions, padding = given["positions"], given.get("padding_mask")
    metadata = model._get_attention_metadata(positions=positions, padding_mask=padding)
    logits = model(given["input"], positions, metadata, padding_mask=padding, aux_loss_denominators=routed_count)
    return F.cross_entropy(logits, given["labels"], reduction="sum") / token_count


@mock.patch.object(attention, "_varlen_attn", _varlen)
@mock.patch.object(attention.FlexInnerAttention, "_compiled_flex_attn", _flex)
@torch.compiler.set_stance("force_eager")
def train(config, data_ranks, seed_checkpoint):
    """Saves the first weights. Returns each step's loss and gradient norm by its number."""
    model = config.model.build()
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_weights(buffer_device=None)
    dcp.save(model.state_dict(), checkpoint_id=seed_checkpoint, no_dist=True)
    optimizers = config.optim.optimizer.build(model_parts=[model])
    model._register_optimizer_hooks(optimizers, [model], _ONE_PROCESS)
    schedulers = config.optim.lr_scheduler.build(optimizers=optimizers, training_steps=config.training.steps)
    steps = {}
    for number, parts in enumerate(_microbatches(config, data_ranks), 1):
        optimizers.zero_grad()
        counts = sum(each.loss_token_counts for each in parts), sum(each.routing_token_counts for each in parts)
        loss = sum(_loss(model, each, *counts) for each in parts)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.max_norm)
        optimizers.step()
        schedulers.step()
        steps[number] = (loss.item(), norm.item())
    return steps
