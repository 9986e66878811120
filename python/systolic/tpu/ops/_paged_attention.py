"""Attention to a cache in pages, for inference servers."""

import torch
from torch import Tensor


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention of packed sequences, whose keys and values are already in the caches. It has no gradient.

    `query` is [rows, heads, features], and the caches are [pages, page size, key heads, features]. Sequence s has
    `lengths[s]` tokens, in the pages `page_table[s]`, and its last ones are the rows from `query_starts[s]` up to
    `query_starts[s + 1]`. These three are int32. Rows of no sequence give zeros. A window of w sees a token and the w
    before it. With `softcap`, a score x becomes `softcap * tanh(x / softcap)`.
    """
    operands = (query, key_cache, value_cache)
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        raise RuntimeError("paged_attention has no gradient; call it under torch.no_grad()")
    result: Tensor = torch.ops.tpu._paged_attention(
        *operands, page_table, query_starts, lengths, scale, window, softcap
    )
    return result


torch.library.register_fake("tpu::_paged_attention", lambda q, _k, v, *_: q.new_empty(*q.shape[:2], v.shape[-1]))
