"""Attention over packed sequences by its definition, with all the scores at once."""

import itertools

import torch


def visible(query_starts, key_starts, shape, window):
    """A sequence's last query lines up with its last key. A side of the window that is -1 has no limit."""
    mask, (left, right) = torch.zeros(shape, dtype=torch.bool), window
    for queries, keys in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        part = torch.ones(queries[1] - queries[0], keys[1] - keys[0], dtype=torch.bool)
        shift = part.shape[1] - part.shape[0]
        part = part if left < 0 else part.triu(shift - left)
        mask[slice(*queries), slice(*keys)] = part if right < 0 else part.tril(shift + right)
    return mask


def attend(query, key, value, mask, scale=None):
    """Of [tokens, heads, features], in float32. Returns the output, and the logsumexp by head."""
    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhf,khf->hqk", query.float(), key) * (scale or query.shape[2] ** -0.5)
    weights = scores.where(mask, -1e30).softmax(2) * mask
    logsumexp = scores.detach().where(mask, -torch.inf).logsumexp(2)
    return torch.einsum("hqk,khf->qhf", weights, value).to(query.dtype), logsumexp
