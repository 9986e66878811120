"""A job's model, data and optimizer in a plain loop on the CPU: no sharding, no compiler and no recomputation.

TorchTitan's trainer cannot serve as this, since it needs an accelerator, as does FlexAttention's backward pass.
"""

import types

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torchtitan.config import ConfigManager
from torchtitan.models.common.attention import FlexAttention

_ONE_PROCESS = types.SimpleNamespace(get_optional_mesh=lambda _: None, ep_enabled=False)


class DenseAttention(torch.nn.Module):
    def forward(self, *operands, attention_masks, **options):
        heads_first = (each.transpose(1, 2) for each in operands)
        return F.scaled_dot_product_attention(*heads_first, attention_masks, **options).transpose(1, 2)


def visible(positions):
    """Each token sees those before it in its own document."""
    documents = (positions == 0).cumsum(1)
    return (documents[:, :, None] == documents[:, None, :]).tril()[:, None]


def build_model(config):
    config.model_spec.model.update_from_config(config=config)
    model = config.model_spec.model.build()
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_weights(buffer_device=None)
    for name in [name for name, module in model.named_modules() if isinstance(module, FlexAttention)]:
        model.set_submodule(name, DenseAttention())
    return model


def batches(config, data_ranks):
    """The inputs, positions and labels of each step, for all the ranks together."""
    shared = {"seq_len": config.training.seq_len, "local_batch_size": config.training.local_batch_size}
    shared["tokenizer"] = config.tokenizer.build(tokenizer_path=config.hf_assets_path)
    loaders = [config.dataloader.build(dp_world_size=data_ranks, dp_rank=rank, **shared) for rank in range(data_ranks)]
    for _, *parts in zip(range(config.training.steps), *loaders, strict=False):
        columns = zip(*((inputs["input"], inputs["positions"], labels) for inputs, labels in parts), strict=True)
        yield map(torch.cat, columns)


def train(arguments, data_ranks, seed_checkpoint):
    """Saves the first weights. Returns each step's loss and gradient norm by its number."""
    config = ConfigManager().parse_args(arguments)
    model = build_model(config)
    dcp.save(model.state_dict(), checkpoint_id=seed_checkpoint, no_dist=True)
    optimizers = config.optimizer.build(model_parts=[model])
    if balance_experts := config.model_spec.post_optimizer_build_fn:
        balance_experts(optimizers, [model], _ONE_PROCESS)
    schedulers = config.lr_scheduler.build(optimizers=optimizers, training_steps=config.training.steps)
    steps = {}
    for number, (tokens, positions, labels) in enumerate(batches(config, data_ranks), 1):
        optimizers.zero_grad()
        logits = model(tokens, positions=positions, attention_masks=visible(positions))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.training.max_norm)
        optimizers.step()
        schedulers.step()
        steps[number] = (loss.item(), norm.item())
    return steps
