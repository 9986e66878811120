"""The workloads in ordinary PyTorch. A model that is trained returns its loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHAIN_LINKS = 16
NORM_EPSILON = 1e-5
ROPE_BASE = 1e4
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
SGD = {"lr": 1e-2, "momentum": 0.9}
CHOSEN_EXPERTS = 2
PATH_STEPS = 8


class Chain(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for _ in range(CHAIN_LINKS):
            x = (x * y + 0.5).relu() - y
        return x.mean()


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return F.cross_entropy(self.layers[-1](x), labels)


class LlamaSizes(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    layers: int


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = positions[:, None] * ROPE_BASE ** (torch.arange(half, device=x.device) / -half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class LlamaLayer(nn.Module):
    def __init__(self, sizes: LlamaSizes, cache: tuple[int, int] | None) -> None:
        super().__init__()
        width, self.features = sizes.width, sizes.width // sizes.heads
        linear = functools.partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, NORM_EPSILON), nn.RMSNorm(width, NORM_EPSILON)
        self.query, self.output = linear(width, width), linear(width, width)
        self.key, self.value = (linear(width, sizes.key_heads * self.features) for _ in range(2))
        self.gate, self.up = linear(width, sizes.hidden), linear(width, sizes.hidden)
        self.down = linear(sizes.hidden, width)
        for name in ("keys", "values"):
            self.register_buffer(name, cache and torch.randn(cache[0], sizes.key_heads, cache[1], self.features))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            each(normed).unflatten(-1, (-1, self.features)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        query, key, mask = rotate(query, positions), rotate(key, positions), None
        if self.keys is not None:
            self.keys.index_copy_(2, positions, key)
            self.values.index_copy_(2, positions, value)
        if len(positions) == 1:
            key, value = self.keys, self.values
            mask = torch.arange(key.shape[2], device=x.device) <= positions[:, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """`cache` is a batch and a length."""

    def __init__(self, sizes: LlamaSizes, cache: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.sizes = sizes
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(LlamaLayer(sizes, cache) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, NORM_EPSILON)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def hidden(self, x: Tensor, positions: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, positions)
        return self.norm(x)


class LlamaTraining(Llama):
    def forward(self, tokens: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.hidden(self.embedding(tokens), positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class LlamaServing(Llama):
    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(self.hidden(self.embedding(tokens), positions)[:, -1]).amax(-1)


class LlamaAttribution(Llama):
    """Integrated gradients of token 0's logit."""

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded = self.embedding(tokens)
        shares = torch.arange(1, PATH_STEPS + 1, dtype=embedded.dtype, device=tokens.device) / PATH_STEPS
        gradient = torch.func.grad(lambda x: self.head(self.hidden(x, positions)[:, -1])[:, 0].sum())
        return (gradient(shares[:, None, None] * embedded).mean(0) * embedded).sum(-1)


class Experts(nn.Module):
    """Each expert has room for twice its share of the tokens, and drops any more."""

    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, x: Tensor) -> Tensor:
        experts = len(self.up)
        room = 2 * CHOSEN_EXPERTS * len(x) // experts
        gates, chosen = self.router(x).softmax(-1).topk(CHOSEN_EXPERTS)
        chosen = chosen.flatten()
        arrivals = (chosen[:, None] == torch.arange(experts, device=x.device)).cumsum(0)
        place = arrivals.gather(1, chosen[:, None])[:, 0] - 1
        fits, slots = place < room, chosen * room + place.clamp(max=room - 1)
        sent = x.repeat_interleave(CHOSEN_EXPERTS, 0) * fits[:, None]
        inboxes = x.new_zeros(experts * room, x.shape[1]).index_add(0, slots, sent).unflatten(0, (experts, room))
        answers = (F.silu(inboxes @ self.up) @ self.down).flatten(0, 1)[slots]
        mixed = (answers * (gates.flatten() * fits)[:, None]).unflatten(0, (-1, CHOSEN_EXPERTS)).sum(1)
        return (x + mixed).square().mean()


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first, self.first_norm = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.second, self.second_norm = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, 2, bias=False) if stride == 2 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second_norm(self.second(self.first_norm(self.first(x)).relu())) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.blocks = nn.Sequential(*(Residual(width * i, width * o) for i, o in [(1, 1), (1, 2), (2, 2), (2, 4)]))
        self.head = nn.Linear(4 * width, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = F.max_pool2d(self.norm(self.stem(images)).relu(), 3, 2, 1)
        return F.cross_entropy(self.head(self.blocks(x).mean((2, 3))), labels)


@dataclasses.dataclass
class Workload:
    model: nn.Module
    inputs: list[Tensor]
    optimizer: str | None = None

    def make_optimizer(self, model: nn.Module, *, capturable: bool = False) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(model.parameters(), **ADAM, capturable=capturable)
        return torch.optim.SGD(model.parameters(), **SGD)


def _llama(is_large: bool) -> LlamaSizes:
    return LlamaSizes(32000, 2048, 5632, 16, 4, 4) if is_large else LlamaSizes(2048, 256, 704, 8, 4, 4)


def _tokens(batch: int, length: int, first: int = 0) -> list[Tensor]:
    return [torch.randint(2048, (batch, length)), torch.arange(first, first + length)]


def _chain(is_large: bool) -> Workload:
    return Workload(Chain(), [torch.rand(*[4096 if is_large else 128] * 2) for _ in range(2)])


def _mlp(is_large: bool) -> Workload:
    batch, width = (1024, 4096) if is_large else (32, 128)
    return Workload(Mlp(width), [torch.randn(batch, width), torch.randint(width, (batch,))], "adam")


def _training(is_large: bool) -> Workload:
    tokens = _tokens(4, 1024 if is_large else 128)
    return Workload(LlamaTraining(_llama(is_large)), [*tokens, tokens[0].roll(-1, 1)], "adam")


def _prefill(is_large: bool) -> Workload:
    length = 1024 if is_large else 256
    return Workload(LlamaServing(_llama(is_large), (1, 2 * length)), _tokens(1, length))


def _decode(is_large: bool) -> Workload:
    batch, length = (32, 2048) if is_large else (2, 128)
    return Workload(LlamaServing(_llama(is_large), (batch, length)), _tokens(batch, 1, length // 2))


def _experts(is_large: bool) -> Workload:
    tokens, width = (8192, 2048) if is_large else (512, 256)
    return Workload(Experts(width, 2 * width, 8), [torch.randn(tokens, width)], "sgd")


def _resnet(is_large: bool) -> Workload:
    batch, side, width = (64, 112, 64) if is_large else (16, 32, 32)
    return Workload(ResNet(width), [torch.randn(batch, 3, side, side), torch.randint(10, (batch,))], "sgd")


def _attribution(is_large: bool) -> Workload:
    return Workload(LlamaAttribution(_llama(is_large)), _tokens(1, 512 if is_large else 32))


_BUILDERS: dict[str, Callable[[bool], Workload]] = {
    "chain": _chain,
    "mlp": _mlp,
    "llama": _training,
    "prefill": _prefill,
    "decode": _decode,
    "experts": _experts,
    "resnet": _resnet,
    "attribution": _attribution,
}
# Those whose ops are too small to hide the cost of launching each.
OP_HEAVY = ["chain", "mlp", "decode"]


def build(name: str, is_large: bool = False, *, has_data: bool = True) -> Workload:
    """Small ones are for the CPU, and large ones, in bfloat16, for an accelerator. A compiler needs no data."""
    torch.manual_seed(0)
    with torch.device("cpu" if has_data else "meta"):
        workload = _BUILDERS[name](is_large)
    workload.model.requires_grad_(workload.optimizer is not None)
    if is_large:
        workload.model.bfloat16()
        workload.inputs = [each.bfloat16() if each.is_floating_point() else each for each in workload.inputs]
    return workload
