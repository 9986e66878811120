"""`torch.tpu.ops`: ops that ATen lacks. Importing it gives the core's `tpu::` ops their gradients and traced shapes."""

from systolic.tpu.ops import _packed_sequence, _recurrent  # noqa: F401 (for their registrations)
from systolic.tpu.ops._attention import splash_sdpa
from systolic.tpu.ops._barrier import optimization_barrier
from systolic.tpu.ops._collectives import all_gather_dim, ragged_all_to_all, recv, reduce_scatter_dim, send
from systolic.tpu.ops._paged_attention import paged_attention
from systolic.tpu.ops._pooling import (
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)
from systolic.tpu.ops._quantized import dequantize_matrix, pack_int4, quantized_matmul
from systolic.tpu.ops._ragged import align_jagged_to_multiple, ragged_dot, ragged_dot_weight_grad, strip_jagged_padding
from systolic.tpu.ops._sparse_embedding import (
    sparse_dense_matmul,
    sparse_dense_matmul_activation_unstack,
    sparse_dense_matmul_grad_with_adagrad,
    sparse_dense_matmul_grad_with_adam,
    sparse_dense_matmul_grad_with_sgd,
    sparse_dense_matmul_gradient_stack,
)
from systolic.tpu.ops._sparse_packing import (
    PackedBags,
    pack_embedding_bags,
    shard_embedding_table,
    sparse_core_count,
    unshard_embedding_table,
)
from systolic.tpu.ops._sparse_rows import sparse_gather, sparse_gather_backward, sparse_iota, sparse_map_row

__all__ = [
    "PackedBags",
    "align_jagged_to_multiple",
    "all_gather_dim",
    "dequantize_matrix",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "optimization_barrier",
    "pack_embedding_bags",
    "pack_int4",
    "paged_attention",
    "quantized_matmul",
    "ragged_all_to_all",
    "ragged_dot",
    "ragged_dot_weight_grad",
    "recv",
    "reduce_scatter_dim",
    "send",
    "shard_embedding_table",
    "sparse_core_count",
    "sparse_dense_matmul",
    "sparse_dense_matmul_activation_unstack",
    "sparse_dense_matmul_grad_with_adagrad",
    "sparse_dense_matmul_grad_with_adam",
    "sparse_dense_matmul_grad_with_sgd",
    "sparse_dense_matmul_gradient_stack",
    "sparse_gather",
    "sparse_gather_backward",
    "sparse_iota",
    "sparse_map_row",
    "splash_sdpa",
    "strip_jagged_padding",
    "unshard_embedding_table",
]
