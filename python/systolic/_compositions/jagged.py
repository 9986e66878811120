"""Attention over nested tensors of the jagged layout, whose other ops PyTorch itself composes from dense ones."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nested._internal import nested_tensor, sdpa

_TOO_LONG = "a sequence is longer than its nested tensor's max_seqlen; give the longest length, or leave it out"

torch.library.register_fake("tpu::_checked", lambda x, *_: torch.empty_like(x))


class _Slots(NamedTuple):
    """For each sequence, and each position up to the longest length."""

    rows: Tensor
    """Its row among the values, or 0 past the sequence's end."""
    is_filled: Tensor


def _longest(x: Any) -> Any:
    """A trace cannot read the offsets, so unless it was told the length it takes a bound."""
    if x._maybe_max_seqlen is None and is_fake(x):
        return x.values().shape[-2]
    return x._get_max_seqlen()


def _lengths(x: Any) -> Tensor:
    lengths: Tensor = x.offsets().diff() if x.lengths() is None else x.lengths()
    return lengths


def _slots(x: Any) -> _Slots:
    positions, lengths = torch.arange(_longest(x), device=x.device), _lengths(x)
    lengths = torch.ops.tpu._checked(lengths, lengths <= positions.shape[0], _TOO_LONG)
    is_filled = positions < lengths[:, None]
    return _Slots((x.offsets()[:-1, None] + positions) * is_filled, is_filled)


def _lie_alike(x: Any, y: Any) -> bool:
    return x.offsets() is y.offsets() and x.lengths() is y.lengths()


def _pad(x: Any, slots: _Slots) -> Tensor:
    """To [batch, head, position, feature]. The padding is zero, since a masked NaN would still spread."""
    rows = x.values().transpose(0, 1) if x.dim() == 4 else x.values().unsqueeze(1)
    padded = rows.index_select(0, slots.rows.flatten()).unflatten(0, slots.rows.shape)
    return torch.where(slots.is_filled[..., None, None], padded, 0).transpose(1, 2)


def serves(query: Any) -> bool:
    """Whether the ragged dimension is the one that is attended over. Otherwise PyTorch calls the dense op."""
    is_ours = isinstance(query, nested_tensor.NestedTensor) and query.device.type == "tpu"
    return is_ours and query.dim() in (3, 4) and query._ragged_idx == query.dim() - 2


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Pads the sequences to the longest, for the dense op. The lengths are data, so no program depends on them."""
    query, key, value, attn_mask = sdpa._autocast(query, key, value, attn_mask)
    sdpa._validate_sdpa_input(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if not query.size(0) == key.size(0) == value.size(0):
        raise RuntimeError("query, key and value must have the same batch size")
    queries = _slots(query)
    keys = queries if _lie_alike(key, query) else _slots(key)
    values = keys if _lie_alike(value, key) else _slots(value)
    if values is not keys and not is_fake(value) and not torch.equal(_lengths(key), _lengths(value)):
        raise RuntimeError("key and value must have the same lengths")
    mask: Tensor | None = keys.is_filled[:, None, None]
    if is_causal and keys is queries:
        # The padding follows every query that counts, so causality hides it.
        mask = None
    elif is_causal:
        mask = (queries.is_filled[:, None, :, None] & keys.is_filled[:, None, None]).tril()
    operands = _pad(query, queries), _pad(key, keys), _pad(value, values)
    padded = F.scaled_dot_product_attention(
        *operands, mask, dropout_p, is_causal and mask is None, scale=scale, enable_gqa=enable_gqa
    )
    padded = torch.where(queries.is_filled[..., None, None], padded.transpose(1, 2), 0)
    rows = padded.new_zeros(query.values().shape[-2], *padded.shape[2:])
    rows = rows.index_add(0, queries.rows.flatten(), padded.flatten(0, 1))
    result: Tensor = nested_tensor.nested_view_from_values_offsets_lengths(
        rows if query.dim() == 4 else rows.squeeze(1),
        query.offsets(),
        query.lengths(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return result.transpose(1, 2) if query.dim() == 4 else result
