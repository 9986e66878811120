"""`torch.tpu.ops`: ops that ATen lacks. Importing it gives the core's `tpu::` ops their gradients and traced shapes."""

from systolic.tpu.ops._attention import splash_sdpa
from systolic.tpu.ops._barrier import optimization_barrier
from systolic.tpu.ops._collectives import all_gather_dim, ragged_all_to_all, recv, reduce_scatter_dim, send
from systolic.tpu.ops._pooling import (
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)
from systolic.tpu.ops._ragged import align_jagged_to_multiple, ragged_dot, ragged_dot_weight_grad, strip_jagged_padding

__all__ = [
    "align_jagged_to_multiple",
    "all_gather_dim",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "recv",
    "reduce_scatter_dim",
    "send",
    "splash_sdpa",
    "strip_jagged_padding",
]
