"""A small transformer, its data, and the losses that one CPU process gets."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

# No count of ranks divides the vocabulary.
VOCABULARY, LENGTH, WIDTH, HEAD_WIDTH, BATCH, STEPS = 37, 6, 32, 8, 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.project = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.attention_norm(x)
        parts = (layer(normed) for layer in (self.query, self.key, self.value))
        heads = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts)
        x = x + self.project(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def transformer(device, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(vocabulary, WIDTH), Block(), Block(), nn.Linear(WIDTH, vocabulary)).to(device)


def optimizer_for(model):
    # A larger epsilon keeps the rounding of a gradient that is nearly zero from deciding a whole step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5, foreach=False)


def batch(step):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@functools.cache
def reference(vocabulary=VOCABULARY):
    """The loss of each step, and the model after the last."""
    model, losses = transformer("cpu", vocabulary), []
    optimizer = optimizer_for(model)
    for tokens, targets in map(batch, range(STEPS)):
        loss = loss_of(model(tokens), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model
