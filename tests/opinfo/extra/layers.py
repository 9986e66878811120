"""Convolution, normalization, resampling, losses, recurrent cells and the transformer's fused ops."""

import torch
import torch.nn.functional as F

from tests.opinfo.entry import call
from tests.opinfo.extra import samples_for

aten = torch.ops.aten
F32 = (torch.float32,)


def _constant(make, *shape, **options):
    return make(*shape, requires_grad=False, **options)


def _unit(make, *shape):
    return make(*shape, low=-1, high=1)


@samples_for(aten._convolution, dtypes=(torch.float32, torch.int64), differentiable=True)
def _convolution(make):
    flags = (False, False, True, True)
    yield call(_unit(make, 2, 4, 7), _unit(make, 6, 2, 3), make(6), [2], [1], [1], False, [0], 2, *flags)
    yield call(_unit(make, 2, 4, 3, 4), _unit(make, 4, 3, 2, 2), None, [2], [2], [3], True, [2, 1], 2, *flags)


def _batch_norm_tensors(make):
    return make(4, 3, 5), make(3), make(3), _constant(make, 3), _constant(make, 3, low=0.5)


@samples_for(aten._batch_norm_no_update, dtypes=F32, differentiable=True)
def _batch_norm_no_update(make):
    yield call(*_batch_norm_tensors(make), 0.1, 1e-5)


@samples_for(torch.batch_norm_update_stats)
def batch_norm_update_stats(make):
    x, _, _, mean, variance = _batch_norm_tensors(make)
    yield call(x, mean, variance, 0.1)
    yield call(x, None, None, 0.1)


def _batch_norm_in_parts(x, grad, weight, bias, running_mean, running_var, parts):
    """As SyncBatchNorm has ranks compute it. The CPU lacks those ops, so it normalizes the whole batch."""
    running, eps = (running_mean, running_var), 1e-3
    if x.is_cpu:
        wide = torch.promote_types(x.dtype, torch.float32)
        y, mean, rstd = torch.native_batch_norm(x.to(wide), weight, bias, *running, True, 0.2, eps)
        grads = aten.native_batch_norm_backward(
            grad.to(wide), x.to(wide), weight, *running, mean, rstd, True, eps, [True] * 3
        )
        return y.to(x.dtype), grads[0].to(x.dtype), *grads[1:]
    counts = [each[:, 0].numel() for each in x.tensor_split(parts)]
    stats = map(torch.stack, zip(*(torch.batch_norm_stats(each, eps) for each in x.tensor_split(parts)), strict=True))
    all_counts = torch.tensor(counts, device=x.device)
    if len(set(counts)) == 1:
        mean, rstd = torch.batch_norm_gather_stats(x, *stats, *running, 0.2, eps, counts[0])
    else:
        mean, rstd = torch.batch_norm_gather_stats_with_counts(x, *stats, *running, 0.2, eps, all_counts.float())
    *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(grad, x, mean, rstd, weight, True, True, True)
    grad_input = torch.batch_norm_backward_elemt(grad, x, mean, rstd, weight, *sums, all_counts.int())
    return torch.batch_norm_elemt(x, weight, bias, mean, rstd, eps), grad_input, grad_weight, grad_bias


@samples_for(_batch_norm_in_parts)
def sync_batch_norm(make):
    for shape, parts in (((6, 3, 5), 2), ((7, 3), 3), ((5, 3, 2, 2), 2)):
        weight, bias, mean, variance = (make(3, dtype=torch.float32, low=0.5, high=2) for _ in range(4))
        yield call(make(*shape), _unit(make, *shape), weight, bias, mean, variance, parts)


@samples_for(F.batch_norm, dtypes=(torch.bfloat16,), differentiable=True)
def batch_norm_with_f32_parameters(make):
    mean, variance = (_constant(make, 3, dtype=torch.float32, low=0.5) for _ in range(2))
    for training in (True, False):
        yield call(make(4, 3, 5), mean, variance, make(3, dtype=torch.float32), None, training)


@samples_for(torch._weight_norm, dtypes=F32, differentiable=True)
def _weight_norm(make):
    yield call(make(4, 3, 2), make(4, 1, 1), 0)
    yield call(make(4, 3, 2), make(1, 1, 2), 2)


@samples_for(F.max_pool2d, differentiable=True)
def max_pool2d_ties(make):
    x = _constant(make, 1, 2, 5, 20, low=0, high=2).floor()
    x[0, 0, 1, 1:3] = torch.nan
    x[0, 1, :3, :3] = -torch.inf
    x.requires_grad_(make().requires_grad)
    yield call(x, 3, 2, 1, return_indices=True)
    yield call(x, (2, 17), (1, 2), return_indices=True)


def _into_out(function):
    return lambda x, *args, **out_name: function(x, *args, **{name: x.new_empty(0) for name in out_name})


@samples_for(_into_out(aten.adaptive_avg_pool2d.out))
def adaptive_avg_pool2d_out(make):
    yield call(make(2, 5, 7), (3, 2), out=True)


@samples_for(_into_out(aten.adaptive_avg_pool3d.out))
def adaptive_avg_pool3d_out(make):
    yield call(make(2, 4, 5, 7), (2, 3, 2), out=True)


@samples_for(lambda grad, x: aten.adaptive_avg_pool3d_backward(grad, x, grad_input=torch.empty_like(x)), dtypes=F32)
def adaptive_avg_pool3d_backward(make):
    yield call(make(2, 2, 3, 2), make(2, 4, 5, 7))


@samples_for(F.interpolate, dtypes=(torch.float32, torch.uint8), differentiable=True)
def interpolate_images(make):
    for mode, antialias in ("bilinear", False), ("bicubic", False), ("bicubic", True), ("lanczos", True):
        yield call(make(1, 3, 9, 6, low=0, high=255), (4, 11), mode=mode, antialias=antialias)


@samples_for(torch._grid_sampler_2d_cpu_fallback, dtypes=F32, differentiable=True)
def _grid_sampler_2d_cpu_fallback(make):
    yield call(make(2, 3, 4, 5), _unit(make, 2, 3, 2, 2), 0, 0, False)


def _ctc_likelihood(log_probs, targets, *rest):
    # The CPU misreads concatenated targets that are strided.
    return torch._ctc_loss(log_probs, targets.contiguous(), *rest)[0]


@samples_for(_ctc_likelihood, dtypes=F32, differentiable=True)
def _ctc_loss(make):
    log_probs, targets = make(6, 3, 4, low=-3, high=0), torch.tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0]])
    yield call(log_probs, targets, torch.tensor([6, 4, 2]), torch.tensor([3, 2, 0]))
    yield call(log_probs, torch.tensor([1, 1, 2, 3, 2]), [3, 4, 0], [3, 2, 0], 0, True)
    yield call(log_probs, targets, [6, 4, 2], [0, 0, 0])


@samples_for(torch._masked_softmax, dtypes=F32, differentiable=True)
def _masked_softmax(make):
    yield call(make(3, 4), torch.ones(3, 4, dtype=torch.bool).triu(2), 1, 2)


@samples_for(torch.lstm_cell, dtypes=F32, differentiable=True)
def lstm_cell(make):
    tensors = _unit(make, 3, 5), (_unit(make, 3, 2), _unit(make, 3, 2)), _unit(make, 8, 5), _unit(make, 8, 2)
    yield call(*tensors)
    yield call(*tensors, _unit(make, 8), _unit(make, 8))


@samples_for(torch.gru_cell, dtypes=F32, differentiable=True)
def gru_cell(make):
    tensors = _unit(make, 3, 5), _unit(make, 3, 2), _unit(make, 6, 5), _unit(make, 6, 2)
    yield call(*tensors)
    yield call(*tensors, _unit(make, 6), _unit(make, 6))


def _linear(make, outputs, inputs):
    return _unit(make, outputs, inputs), _unit(make, outputs)


def _padding_mask():
    return torch.arange(3) >= torch.tensor([[3], [2]])


@samples_for(torch._native_multi_head_attention, dtypes=F32)
def _native_multi_head_attention(make):
    arguments = (*(_unit(make, 2, 3, 4) for _ in range(3)), 4, 2, *_linear(make, 12, 4), *_linear(make, 4, 4))
    yield call(*arguments)
    yield call(*arguments, _padding_mask(), True, False, 1)
    yield call(*arguments, torch.ones(3, 3, dtype=torch.bool).triu(1), False, True, 0)


@samples_for(torch._transformer_encoder_layer_fwd, dtypes=F32)
def _transformer_encoder_layer_fwd(make):
    attention = (_unit(make, 2, 3, 4), 4, 2, *_linear(make, 12, 4), *_linear(make, 4, 4))
    rest = (1e-5, *(_unit(make, 4) for _ in range(4)), *_linear(make, 6, 4), *_linear(make, 4, 6))
    yield call(*attention, False, False, *rest)
    yield call(*attention, True, True, *rest, _padding_mask(), 1)


@samples_for(torch._nested_tensor_from_mask_left_aligned, dtypes=F32)
def _nested_tensor_from_mask_left_aligned(make):
    yield call(make(2, 3, 4), _padding_mask())


def _cudnn_attention(query, key, value, bias, is_causal):
    if query.is_cpu:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, is_causal=is_causal, scale=0.7)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, bias, True, 0, is_causal, scale=0.7)[0]


@samples_for(_cudnn_attention, dtypes=F32, differentiable=True)
def cudnn_attention(make):
    inputs = [_unit(make, 2, 2, length, 4) for length in (3, 5, 5)]
    yield call(*inputs, None, True)
    yield call(*inputs, make(2, 2, 3, 5, requires_grad=False), False)


def _efficient_attention(query, key, value, bias):
    with torch.nn.attention.sdpa_kernel(
        torch.nn.attention.SDPBackend.MATH if query.is_cpu else torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION
    ):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, is_causal=bias is None)


@samples_for(_efficient_attention, dtypes=F32, differentiable=True)
def efficient_attention(make):
    inputs = [_unit(make, 2, 2, length, 4) for length in (3, 5, 5)]
    yield call(*inputs, None)
    yield call(*inputs, make(2, 2, 3, 5))


def _native_norm(x, *args):
    return torch.ops.aten.norm(x, *args[:3]) if x.is_cpu else torch.ops.aten.native_norm(x, *args)


@samples_for(_native_norm)
def native_norm(make):
    yield call(make(3, 4))
    yield call(make(3, 4), 3)
    yield call(make(3, 4), 1, [1], True, None)
