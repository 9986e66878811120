"""The SparseCores' embedding lookup, its fused updates, and the stacking of features. See docs/sparse-core.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from systolic.tpu.ops._sparse_across import group_for


def sparse_dense_matmul(
    row_pointers: Tensor,
    embedding_ids: Tensor,
    sample_ids: Tensor,
    gains: Tensor,
    embedding_table: Tensor,
    device_batch_size: int,
    max_ids_per_partition: int,
    max_unique_ids_per_partition: int,
    enable_minibatching: bool = False,
) -> Tensor:
    """Each sample's weighted sum of rows of a sharded table, for ids that `pack_embedding_bags` has packed.

    A table that requires a gradient gets a dense one, and `gains` get none.
    """
    csr = (row_pointers, embedding_ids, sample_ids, gains)
    settings = (device_batch_size, max_ids_per_partition, max_unique_ids_per_partition, enable_minibatching)
    group = group_for(row_pointers)
    op, last = (torch.ops.tpu._sparse_dense_matmul, ()) if group is None else (torch.ops.tpu._sharded_lookup, (group,))
    result: Tensor = op(*csr, embedding_table, *settings, *last)
    return result


@torch.no_grad()
def sparse_dense_matmul_grad_with_sgd(
    row_pointers: Tensor,
    embedding_ids: Tensor,
    sample_ids: Tensor,
    gains: Tensor,
    embedding_table: Tensor,
    activations_grad: Tensor,
    learning_rate: Tensor,
    device_batch_size: int,
    max_ids_per_partition: int,
    max_unique_ids_per_partition: int,
    computation_name: str = "",
    enable_minibatching: bool = False,
) -> Tensor:
    """The table after a step of SGD on the rows that were looked up: p -= lr * g, for a row's whole gradient g.

    As in the other updates, the result is a new tensor, and `computation_name` labels the update in profiles.
    """
    tensors = [row_pointers, embedding_ids, sample_ids, gains, embedding_table, activations_grad, learning_rate]
    limits = [device_batch_size, max_ids_per_partition, max_unique_ids_per_partition]
    return _update("sgd", tensors, [], limits, computation_name, enable_minibatching)[0]


@torch.no_grad()
def sparse_dense_matmul_grad_with_adagrad(
    row_pointers: Tensor,
    embedding_ids: Tensor,
    sample_ids: Tensor,
    gains: Tensor,
    embedding_table: Tensor,
    accumulator: Tensor,
    activations_grad: Tensor,
    learning_rate: Tensor,
    epsilon: float,
    device_batch_size: int,
    max_ids_per_partition: int,
    max_unique_ids_per_partition: int,
    computation_name: str = "",
    enable_minibatching: bool = False,
) -> tuple[Tensor, Tensor]:
    """The table and the accumulator after a step of Adagrad. The accumulator may have one number for each row.

    It is a += g ** 2, and then p -= lr * g / (sqrt(a) + epsilon). One number for a row takes the mean of g ** 2.
    """
    csr = (row_pointers, embedding_ids, sample_ids, gains)
    tensors = [*csr, embedding_table, accumulator, activations_grad, learning_rate]
    limits = [device_batch_size, max_ids_per_partition, max_unique_ids_per_partition]
    table, accumulator = _update("adagrad", tensors, [epsilon], limits, computation_name, enable_minibatching)
    return table, accumulator


@torch.no_grad()
def sparse_dense_matmul_grad_with_adam(
    row_pointers: Tensor,
    embedding_ids: Tensor,
    sample_ids: Tensor,
    gains: Tensor,
    embedding_table: Tensor,
    momentum: Tensor,
    velocity: Tensor,
    activations_grad: Tensor,
    alpha_t: Tensor,
    beta_1: float,
    beta_2: float,
    epsilon: float,
    device_batch_size: int,
    max_ids_per_partition: int,
    max_unique_ids_per_partition: int,
    computation_name: str = "",
    enable_minibatching: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The table and both moments after a step of Adam. The velocity may have one number for each row.

    It is m += (1 - beta_1) * (g - m), v += (1 - beta_2) * (g ** 2 - v), and then
    p -= alpha_t * m / (sqrt(v) + epsilon). With alpha_t = lr * sqrt(1 - beta_2 ** t) / (1 - beta_1 ** t), that is
    `torch.optim.SparseAdam`.
    """
    csr = (row_pointers, embedding_ids, sample_ids, gains)
    tensors, rates = [*csr, embedding_table, momentum, velocity, activations_grad, alpha_t], [beta_1, beta_2, epsilon]
    limits = [device_batch_size, max_ids_per_partition, max_unique_ids_per_partition]
    table, momentum, velocity = _update("adam", tensors, rates, limits, computation_name, enable_minibatching)
    return table, momentum, velocity


def _update(optimizer: str, tensors: list[Tensor], rates: list[float], limits: list[int], *rest: Any) -> list[Tensor]:
    """Gives the new state. `rest` is `computation_name` and `enable_minibatching`."""
    if (group := group_for(tensors[0])) is not None:
        return list(torch.ops.tpu._sharded_update(optimizer, tensors, rates, limits, *rest, group))
    state = getattr(torch.ops.tpu, f"_sparse_dense_matmul_grad_with_{optimizer}")(*tensors, *rates, *limits, *rest)
    return [state] if isinstance(state, Tensor) else list(state)


def sparse_dense_matmul_activation_unstack(
    stacked_activations: Tensor, per_feature_batch_sizes: Sequence[int], per_feature_dims: Sequence[int]
) -> list[Tensor]:
    """Each feature's activations, from a batch in which each SparseCore's part holds its part of each in turn."""
    sizes = (list(per_feature_batch_sizes), list(per_feature_dims))
    return list(torch.ops.tpu._sparse_dense_matmul_activation_unstack(stacked_activations, *sizes))


def sparse_dense_matmul_gradient_stack(
    unstacked_gradients: Sequence[Tensor], stacked_batch_size: int, stacked_feature_dim: int
) -> Tensor:
    """The inverse of `sparse_dense_matmul_activation_unstack`. Narrow features are padded with zeros."""
    if not len(unstacked_gradients):
        raise ValueError("unstacked_gradients must hold at least one tensor")
    result: Tensor = torch.ops.tpu._sparse_dense_matmul_gradient_stack(
        list(unstacked_gradients), stacked_batch_size, stacked_feature_dim
    )
    return result


def _empties(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in tensors)


def _unstacked_shapes(stacked: Tensor, batch_sizes: list[int], dims: list[int]) -> list[Tensor]:
    return [stacked.new_empty(shape) for shape in zip(batch_sizes, dims, strict=True)]


def _save_lookup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.shape, ctx.limits, ctx.is_minibatched = inputs[4].shape, list(inputs[5:8]), inputs[8]


@torch.autograd.function.once_differentiable
def _lookup_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[3]:
        raise NotImplementedError("sparse_dense_matmul has no gradient for gains; detach them, or use F.embedding_bag")
    tensors = [*ctx.saved_tensors, grad.new_zeros(ctx.shape), grad, grad.new_full((), -1)]
    (table_grad,) = _update("sgd", tensors, [], ctx.limits, "", ctx.is_minibatched)
    return None, None, None, None, table_grad, *(None for _ in ctx.needs_input_grad[5:])


def _save_stacked_shape(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.shape = inputs[0].shape


def _unstack_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, None, None]:
    return sparse_dense_matmul_gradient_stack(grads, *ctx.shape), None, None


def _save_feature_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = [[each.shape[dim] for each in inputs[0]] for dim in (0, 1)]


def _stack_backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None, None]:
    return sparse_dense_matmul_activation_unstack(grad, *ctx.sizes), None, None


_NAME = "tpu::_sparse_dense_matmul"
for _lookup in (_NAME, "tpu::_sharded_lookup"):
    torch.library.register_fake(_lookup, lambda *args: args[4].new_empty(args[5], args[4].shape[-1]))
    torch.library.register_autograd(_lookup, _lookup_backward, setup_context=_save_lookup)
torch.library.register_fake("tpu::_sharded_update", lambda *args: list(_empties(args[1][4:-2])))
torch.library.register_fake(f"{_NAME}_grad_with_sgd", lambda *args: _empties(args[4:5])[0])
torch.library.register_fake(f"{_NAME}_grad_with_adagrad", lambda *args: _empties(args[4:6]))
torch.library.register_fake(f"{_NAME}_grad_with_adam", lambda *args: _empties(args[4:7]))
torch.library.register_fake(f"{_NAME}_activation_unstack", _unstacked_shapes)
torch.library.register_fake(f"{_NAME}_gradient_stack", lambda features, *shape: features[0].new_empty(shape))
torch.library.register_autograd(f"{_NAME}_activation_unstack", _unstack_backward, setup_context=_save_stacked_shape)
torch.library.register_autograd(f"{_NAME}_gradient_stack", _stack_backward, setup_context=_save_feature_shapes)
