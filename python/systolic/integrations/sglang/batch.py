"""Cuts SGLang's batch into launches, and pads each to its bucket.

Attention is causal and reads the cache, so the tokens may be cut anywhere.
"""

from typing import Any

import numpy as np

from systolic.integrations._steps import StepInputs, padding


class Batch:
    """A ForwardBatch's tokens, laid end to end."""

    def __init__(self, forward_batch: Any, first_slots: np.ndarray, page_size: int) -> None:
        """`first_slots` has, for each request of the server, the slot that begins each of its pages."""
        self._tokens, self._positions = forward_batch.input_ids.numpy(), forward_batch.positions.numpy()
        self._slots, self._lengths = forward_batch.out_cache_loc.numpy(), forward_batch.seq_lens.numpy()
        self._pages = first_slots[forward_batch.req_pool_indices.numpy()] // page_size
        is_decode = forward_batch.forward_mode.is_decode()
        self.ends = np.cumsum(np.ones_like(self._lengths) if is_decode else forward_batch.extend_seq_lens_cpu)
        """The row after each sequence's last."""

    def step_inputs(self, rows: range, bucket: int, table_shape: tuple[int, int]) -> StepInputs:
        inputs, part = padding(bucket, table_shape), slice(rows.start, rows.stop)
        inputs.tokens[: len(rows)] = self._tokens[part]
        inputs.positions[: len(rows)] = self._positions[part]
        inputs.slots[: len(rows)] = self._slots[part]
        first, last = np.searchsorted(self.ends, [rows[0], rows[-1]], side="right")
        sequences, count = slice(first, last + 1), last + 1 - first
        ends = np.minimum(self.ends[sequences], rows.stop)
        inputs.page_table[:count] = self._pages[sequences]
        inputs.lengths[:count] = self._lengths[sequences] - (self.ends[sequences] - ends)
        inputs.query_starts[1:] = len(rows)
        inputs.query_starts[1 : count + 1] = ends - rows.start
        return inputs
