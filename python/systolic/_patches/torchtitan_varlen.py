"""Kernels for `torch.nn.attention.varlen`, TorchTitan's usual attention, whose own are CUDA's.

The packed sequences are one batch of FlexAttention, in which each query sees a range of keys.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.attention import varlen

from systolic import _C
from systolic._compile import flex, flex_forms
from systolic.recording import Recording

_BLOCK = 128
_VMAP = [
    getattr(DispatchKey, f"FuncTorch{name}")
    for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode")
]
_recordings: dict[tuple[object, ...], Recording] = {}


@functools.cache
def register_kernels() -> None:
    varlen._varlen_attn.register_kernel("tpu")(_forward)
    varlen._varlen_attn_backward.register_kernel("tpu")(_backward)
    varlen._varlen_attn.register_fake(_fake_forward)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Before torch 2.15, the tracer takes the output to be as wide as the query, and not as the value."""
    output, *others = varlen._varlen_attn_fake(query, key, value, *args, **kwargs)
    if query.device.type == "tpu" and output.shape[-1] != value.shape[-1]:
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
    return output, *others


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor | None,
    _longest_query: int,
    _longest_key: int,
    is_causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    _enable_gqa: bool = False,
    used_keys: Tensor | None = None,
    block_table: Tensor | None = None,
    *_tuning: object,
) -> tuple[Tensor, Tensor, Tensor]:
    if block_table is not None or key_starts is None:
        raise NotImplementedError('On "tpu", varlen_attn takes no cache in pages. Use torch.tpu.ops.paged_attention')
    if query.dim() != 3 or key.dim() != 3 or key.shape[:2] != value.shape[:2] or key.shape[2] != query.shape[2]:
        raise ValueError(
            "varlen_attn takes [tokens, heads, features], with a value for each key and the query's features in the "
            f"key, but got {[list(each.shape) for each in (query, key, value)]}"
        )
    ranges = _visible_keys(query, query_starts, key_starts, is_causal, window, used_keys)
    output, logsumexp = _run(_attend, scale, query, key, value, *ranges)
    # The last is the state of dropout, which this op never has.
    return output, logsumexp, torch.zeros(2, dtype=torch.uint64, device=query.device)


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    _longest_query: int,
    _longest_key: int,
    is_causal: bool,
    _dropout_state: Tensor,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    *_tuning: object,
) -> tuple[Tensor, ...]:
    ranges = _visible_keys(query, query_starts, key_starts, is_causal, window, None)
    return _run(_differentiate, scale, query, key, value, *ranges, output, logsumexp, grad)


def _visible_keys(
    query: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    is_causal: bool,
    window: Sequence[int] | None,
    used_keys: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Where each query's keys start and stop. Rows after the last sequence see none."""
    if query_starts.dim() != 1 or query_starts.shape != key_starts.shape or len(query_starts) < 2:
        raise ValueError(
            "cu_seq_q and cu_seq_k must each have the start of every sequence and the end of the last, but their "
            f"shapes are {list(query_starts.shape)} and {list(key_starts.shape)}"
        )
    left, right = window or (-1, -1)
    rows, ends = flex.indices(len(query)), query_starts[1:].int()
    sequence = (rows[:, None] >= ends[:-1]).sum(1)
    start = key_starts[sequence].int()
    stop = (key_starts[sequence + 1] if used_keys is None else start + used_keys[sequence]).int()
    # As in FlashAttention, a sequence's last query lines up with its last key.
    own = rows - ends[sequence] + stop
    if left >= 0:
        start = start.maximum(own - left)
    if is_causal or right >= 0:
        stop = stop.minimum(own + (0 if is_causal else right) + 1)
    return start, stop.where(rows < ends[-1], 0)


def _run(function: Callable[..., tuple[Tensor, ...]], scale: float | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Every layer and step has the same shapes, and so shares one recording."""
    scale = tensors[0].shape[-1] ** -0.5 if scale is None else scale
    inputs = [each.detach() for each in tensors]
    key = function, scale, _C.precision(), *((each.shape, each.stride(), each.dtype) for each in inputs)
    if key not in _recordings:
        # A dispatch mode, such as that of selective checkpointing, calls a kernel with vmap switched off.
        included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        with torch._C._ForceDispatchKeyGuard(included, functools.reduce(DispatchKeySet.remove, _VMAP, excluded)):
            _recordings[key] = Recording(functools.partial(function, scale), *inputs)
    results: Any = _recordings[key](*inputs)
    return tuple(results)


def _attend(scale: float, query: Tensor, key: Tensor, value: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, ...]:
    mask = _block_mask(start, stop, len(key))
    output, logsumexp, _ = flex_forms.attend(
        *map(_as_batch, (query, key, value)), _same_score, mask, scale, {}, (), (start, stop)
    )
    return output[0].transpose(0, 1), (logsumexp[0] * math.log(2)).float().contiguous()


def _differentiate(scale: float, *tensors: Tensor) -> tuple[Tensor, ...]:
    query, key, value, start, stop, output, logsumexp, grad = tensors
    saved = *map(_as_batch, (query, key, value, output)), logsumexp[None] / math.log(2)
    mask = _block_mask(start, stop, len(key))
    *gradients, _ = flex_forms.differentiate(
        *saved, _as_batch(grad), None, _same_score, _same_gradient, mask, scale, {}, (), (start, stop)
    )
    return tuple(each[0].transpose(0, 1) for each in gradients)


def _as_batch(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]


def _block_mask(start: Tensor, stop: Tensor, key_count: int) -> tuple[Any, ...]:
    """It lists, for each block of queries, the blocks of keys from the first that any of them sees to the last."""

    def by_block(bounds: Tensor, neutral: int) -> Tensor:
        padded = torch.nn.functional.pad(bounds.where(start < stop, neutral), (0, -len(bounds) % _BLOCK), value=neutral)
        return padded.view(-1, _BLOCK)

    blocks = flex.indices(math.ceil(key_count / _BLOCK))
    first = by_block(start, key_count).amin(1) // _BLOCK
    counts = ((by_block(stop, 0).amax(1) + _BLOCK - 1) // _BLOCK - first).clamp(min=0)
    listed = (first[:, None] + blocks) % len(blocks)
    # Those parts of `BlockMask.as_tuple` that the device reads. No block is listed as full.
    return len(start), key_count, counts[None, None], listed[None, None], None, None, _BLOCK, _BLOCK, _is_visible


def _is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    return (key >= start[query]) & (key < stop[query])


def _same_score(score: Tensor, *_indices: Tensor) -> Tensor:
    return score


def _same_gradient(*score_indices_and_gradient: Tensor) -> tuple[Tensor | None, ...]:
    return score_indices_and_gradient[-1], None, None, None, None
