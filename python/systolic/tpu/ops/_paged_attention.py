"""Attention to a cache in pages, for inference servers."""

from typing import Any

import torch
from torch import Tensor


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    value_features: int | None = None,
    is_causal: bool = True,
) -> Tensor:
    """Attention of packed sequences, whose keys and values are already in the caches. It has no gradient.

    `query` is [rows, heads, features], and the caches are [pages, page size, key heads, features], in its dtype or in
    float8. Sequence s has `lengths[s]` tokens, in the pages `page_table[s]`, and its last ones are the rows from
    `query_starts[s]` up to `query_starts[s + 1]`. These three are int32. Rows of no sequence give zeros.

    A window of w sees a token and the w before it, and unless `is_causal` also the w after it. With `softcap`, a score
    x becomes `softcap * tanh(x / softcap)`. `sinks` has a score for each head, which joins the softmax with a value of
    zero. Without a `value_cache`, the first `value_features` of each key are its value, as in latent attention.
    """
    operands = (query, key_cache, value_cache)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*operands, sinks)):
        raise RuntimeError("paged_attention has no gradient; call it under torch.no_grad()")
    result: Tensor = torch.ops.tpu._paged_attention(
        *operands, page_table, query_starts, lengths, scale, window, softcap, sinks, value_features, is_causal
    )
    return result


@torch.library.register_fake("tpu::_paged_attention")  # type: ignore[untyped-decorator]
def _shape(query: Tensor, _keys: Tensor, values: Tensor | None, *rest: Any) -> Tensor:
    *_, value_features, _is_causal = rest
    return query.new_empty(*query.shape[:2], value_features if values is None else values.shape[-1])
