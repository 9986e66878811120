"""Reinforcement learning in the manner of VeRL: one policy on device "tpu" generates and is trained, in turn.

A small Llama learns by GRPO, from rewards alone, to count on from its prompt's last digit up to 9 and then stop.
Prompts and responses vary in length, and every step changes the weights, yet only the first round compiles anything.
"""

import argparse
import copy
import random
import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

# The other tokens are the digits.
END, PAD = 10, 11
PROMPT_LENGTH, RESPONSE_LENGTH = 4, 6
PROMPTS, GROUP = 8, 8
MINI_BATCHES, CLIP, KL_WEIGHT = 2, 0.2, 0.001


class Rollouts(NamedTuple):
    """As in VeRL, prompts are padded on the left and responses on the right, to fixed lengths."""

    tokens: torch.Tensor
    mean_reward: float
    advantages: torch.Tensor
    old_log_probs: torch.Tensor
    reference_log_probs: torch.Tensor


def random_prompt() -> list[int]:
    return [*random.choices(range(10), k=random.randrange(PROMPT_LENGTH)), random.randrange(10 - RESPONSE_LENGTH, 10)]


def reward(prompt: list[int], response: list[int]) -> float:
    """The share of the right answer with which the response begins."""
    answer = [*range(prompt[-1] + 1, 10), END]
    mistakes = (place for place, (given, right) in enumerate(zip(response, answer, strict=False)) if given != right)
    return next(mistakes, len(answer)) / len(answer)


def positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def generate(policy: LlamaForCausalLM, prompts: list[list[int]]) -> torch.Tensor:
    """The prompts with a sampled response to each. The cache has a fixed size, so every token takes one program."""
    rows = [[PAD] * (PROMPT_LENGTH - len(prompt)) + prompt + [PAD] * RESPONSE_LENGTH for prompt in prompts]
    tokens, fresh = torch.tensor(rows, device="tpu"), torch.arange(PROMPT_LENGTH, device="tpu")
    cache = StaticCache(policy.config, max_cache_len=PROMPT_LENGTH + RESPONSE_LENGTH)
    for _ in range(RESPONSE_LENGTH):
        ids, mask = tokens[:, fresh], tokens != PAD
        logits = policy(ids, attention_mask=mask, position_ids=positions(mask)[:, fresh], cache=cache).logits
        sampled = logits[:, -1, :PAD].softmax(1).multinomial(1)
        fresh = fresh[-1:] + 1
        tokens[:, fresh] = sampled.masked_fill(ids[:, -1:] >= END, PAD)
        torch.tpu.synchronize()
    return tokens


def log_probs(model: LlamaForCausalLM, tokens: torch.Tensor) -> torch.Tensor:
    """Of each token of the responses, and zero for their padding."""
    mask, responses = tokens != PAD, tokens[:, PROMPT_LENGTH:]
    logits = model(tokens, attention_mask=mask, position_ids=positions(mask), use_cache=False).logits
    choices = logits[:, PROMPT_LENGTH - 1 : -1, :PAD]
    return -F.cross_entropy(choices.transpose(1, 2), responses, ignore_index=PAD, reduction="none")


@torch.no_grad()
def roll_out(policy: LlamaForCausalLM, reference: LlamaForCausalLM) -> Rollouts:
    """A mini-batch. A response's advantage is over the others to the same prompt."""
    prompts = [prompt for _ in range(PROMPTS) for prompt in [random_prompt()] * GROUP]
    tokens = generate(policy, prompts)
    rewards = torch.tensor(list(map(reward, prompts, tokens.cpu()[:, PROMPT_LENGTH:].tolist()))).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    scores = log_probs(policy, tokens), log_probs(reference, tokens)
    torch.tpu.synchronize()
    return Rollouts(tokens, rewards.mean().item(), advantages.view(-1, 1).to("tpu"), *scores)


def train(policy: LlamaForCausalLM, optimizer: torch.optim.Optimizer, batch: Rollouts) -> None:
    """A step of PPO's clipped objective, with a penalty for leaving the reference."""
    scores = log_probs(policy, batch.tokens)
    ratio, drift = (scores - batch.old_log_probs).exp(), batch.reference_log_probs - scores
    gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantages)
    losses = KL_WEIGHT * (drift.exp() - drift - 1) - gain
    mask = batch.tokens[:, PROMPT_LENGTH:] != PAD
    ((losses * mask).sum() / mask.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--learning-rate", type=float, default=2e-3)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
random.seed(arguments.seed)
torch.manual_seed(arguments.seed)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": arguments.layers}
policy = LlamaForCausalLM(LlamaConfig(vocab_size=PAD + 1, eos_token_id=END, pad_token_id=PAD, **sizes))
reference = copy.deepcopy(policy).to("tpu")
optimizer = torch.optim.AdamW(policy.to("tpu").parameters(), lr=arguments.learning_rate)

for number in range(1, arguments.rounds + 1):
    start, programs = time.perf_counter(), torch.tpu.stats()["programs"]
    batches = [roll_out(policy, reference) for _ in range(MINI_BATCHES)]
    for batch in batches:
        train(policy, optimizer, batch)
    torch.tpu.synchronize()
    programs = torch.tpu.stats()["programs"] - programs
    mean_reward = statistics.fmean(batch.mean_reward for batch in batches)
    print(f"round {number:3}  reward {mean_reward:.2f}  {time.perf_counter() - start:6.2f} s  {programs} new programs")
