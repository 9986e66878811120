"""A mixture of experts, for a server's step. It reads the weights of only those experts that its tokens go to."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from systolic._compile.control_flow import while_loop
from systolic.tpu.ops import ragged_dot

NO_EXPERT = -1
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {"softmax": lambda x: x.softmax(1), "sigmoid": torch.sigmoid}

_FEWEST_TILE_ROWS, _MOST_TILE_ROWS = 16, 512


class Packed(Protocol):
    """The experts' matrices in another form, such as a quantized one, which is unpacked only for the experts used."""

    @property
    def shape(self) -> torch.Size:
        """That of the tensor for which it stands."""

    @property
    def parts(self) -> Sequence[Tensor]:
        """Each is [experts, ...]."""

    def unpack(self, *parts: Tensor) -> Tensor:
        """From one expert's share of each part, its matrix."""


Matrices = Tensor | Packed
"""[experts, outputs, inputs]"""


def in_product_order(weight: torch.nn.Parameter) -> None:
    """Gives matrices that are not yet loaded the order of `ragged_dot`, or a TPU would transpose all in each step."""
    experts, outputs, inputs = weight.shape
    weight.data = weight.new_empty(experts, inputs, outputs).mT


def route(
    logits: Tensor,
    count: int,
    *,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 weights and the numbers of each token's `count` experts.

    The bias sways the choice, but not the weights. With `groups` of (g, n) the experts form g groups, and only the best
    n of those are chosen from. A group is as good as its best expert, or with a bias as its best two.
    """
    scores = SCORINGS[scoring](logits.float())
    ranked = scores if bias is None else scores + bias
    if groups is not None and groups[1] < groups[0]:
        grouped = ranked.unflatten(1, (groups[0], -1))
        merits = grouped.amax(2) if bias is None else grouped.topk(2).values.sum(2)
        is_kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, merits.topk(groups[1]).indices, True)
        ranked = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
    chosen = ranked.topk(count).indices
    weights = scores.gather(1, chosen)
    if renormalize:
        # Sigmoids may all be zero.
        weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return weights, chosen


def _gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The first half of the features are the gates of the second."""

    def apply(features: Tensor) -> Tensor:
        gate, up = features.chunk(2, 1)
        return activation(gate) * up

    return apply


ACTIVATIONS = {
    "silu": _gated(F.silu),
    "gelu": _gated(F.gelu),
    "gelu_tanh": _gated(functools.partial(F.gelu, approximate="tanh")),
}


def clamped_swiglu(features: Tensor, alpha: float, limit: float) -> Tensor:
    """That of gpt-oss, in which each gate comes just before its feature."""
    gate, up = features[:, ::2].clamp(max=limit), features[:, 1::2].clamp(-limit, limit)
    return gate * (gate * alpha).sigmoid() * (up + 1)


class Experts(NamedTuple):
    """Those that this rank holds, or with tensor parallelism its share of each. The ranks' results are to be summed."""

    gate_up: Matrices
    down: Matrices
    activation: Callable[[Tensor], Tensor]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def mix(self, hidden: Tensor, weights: Tensor, chosen: Tensor, token_count: Tensor) -> Tensor:
        """The weighted sum of each token's experts.

        `chosen` is [tokens, choices], with NO_EXPERT for another rank's. Rows from `token_count` on are padding.
        """
        (tokens, choices), count = chosen.shape, self.down.shape[0]
        is_used = (chosen != NO_EXPERT) & (_range(tokens) < token_count)[:, None]
        # The unused choices go last, where the products leave them out.
        experts, order = chosen.int().where(is_used, count).flatten().sort(stable=True)
        sizes = (experts[:, None] == _range(count)).sum(0, dtype=torch.int32)

        def project(rows: Tensor, matrices: Matrices, bias: Tensor | None) -> Tensor:
            product = (
                ragged_dot(rows, matrices.mT, sizes)
                if isinstance(matrices, Tensor)
                else _packed_dot(rows, matrices, sizes)
            )
            return product if bias is None else (product + bias[experts.clamp(max=count - 1)]).to(rows.dtype)

        rows = project(hidden[order.div(choices, rounding_mode="trunc")], self.gate_up, self.gate_up_bias)
        rows = project(self.activation(rows), self.down, self.down_bias)
        places = torch.empty_like(experts).scatter(0, order, _range(len(order))).view(tokens, choices)
        return (rows[places].float() * weights[..., None]).where(is_used[..., None], 0).sum(1).to(hidden.dtype)


def _range(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="tpu")


def _packed_dot(rows: Tensor, matrices: Packed, sizes: Tensor) -> Tensor:
    """As `ragged_dot`, within a recording. Each turn of a loop unpacks one expert, for a tile of its rows."""
    count, ends = len(rows), sizes.cumsum(0, dtype=torch.int32)
    # Twice the mean, so that few experts are unpacked a second time.
    tile = min(max(2 * count // len(sizes), _FEWEST_TILE_ROWS), _MOST_TILE_ROWS, count)

    def multiply_tile(start: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
        expert = (ends <= start).sum(0, keepdim=True, dtype=torch.int32)
        stop, numbers = ends.index_select(0, expert)[0].minimum(start + tile), start + _range(tile)
        matrix = matrices.unpack(*(part.index_select(0, expert)[0] for part in matrices.parts))
        product = F.linear(rows[numbers.clamp(max=count - 1)], matrix.to(rows.dtype))
        # A spare row takes what lies beyond the expert's own.
        return stop, result.index_put((numbers.where(numbers < stop, count),), product)

    carries = sizes.new_zeros(()), rows.new_zeros(count + 1, matrices.shape[1])
    result: Tensor = while_loop(lambda start, _: start < ends[-1], multiply_tile, carries, ())[1]
    return result[:count]
