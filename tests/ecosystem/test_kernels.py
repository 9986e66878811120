"""Pallas kernels that others wrote or generate. The host interprets them; each must also lower to Mosaic."""

import helion
import helion.language as hl
import jax
import pytest
import tokamax
import torch
import torch.nn.functional as F
from absl import flags
from torch.tpu.pallas import jax_op

from systolic import _C
from tests.support import assert_same, compiled, moved

# Tokamax would otherwise take pytest's command line for its own.
flags.FLAGS.mark_as_parsed()


def assert_matches(function, inputs, expected, **tolerances):
    assert_same(function(*moved(inputs)), expected, **tolerances)
    recorded = _C.Recorded(lambda each: [function(*each)], [each.to("meta") for each in inputs])
    assert "tpu_custom_call" in recorded.stablehlo(_C.PRINT_FOR_TPU)


def test_tokamaxs_ragged_dot():
    @jax_op("tokamax::ragged_dot")
    def ragged_dot(x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        return tokamax.ragged_dot(x, weights, sizes, implementation="mosaic")

    x, weights, sizes = torch.randn(256, 128), torch.randn(3, 128, 256), [100, 0, 156]
    expected = torch.cat([rows @ weight for rows, weight in zip(x.split(sizes), weights, strict=True)])
    assert_matches(ragged_dot, (x, weights, torch.tensor(sizes, dtype=torch.int32)), expected, rtol=1e-4, atol=1e-4)


def test_tokamaxs_attention():
    @jax_op("tokamax::attention")
    def attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return tokamax.dot_product_attention(query, key, value, is_causal=True, implementation="mosaic")

    inputs = [torch.randn(1, 256, 2, 128) for _ in range(3)]
    expected = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in inputs), is_causal=True)
    assert_matches(attention, inputs, expected.transpose(1, 2), rtol=1e-4, atol=1e-4)


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[128, 128, 128]))
def matmul(x, y):
    result = torch.empty([x.size(0), y.size(1)], dtype=x.dtype, device=x.device)
    for rows, columns in hl.tile(result.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(x.size(1)):
            total = torch.addmm(total, x[rows, inner], y[inner, columns])
        result[rows, columns] = total.relu()
    return result


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[8]))
def accumulate(total, x, scale):
    doubled = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        total[rows, :] = total[rows, :] + x[rows, :] * scale
        doubled[rows, :] = x[rows, :] * 2
    return doubled


@pytest.mark.parametrize("inner", [256, 200])
def test_helions_matmul(inner):
    x, y = torch.randn(256, inner), torch.randn(inner, 128)
    assert_matches(matmul, (x, y), (x @ y).relu(), rtol=1e-4, atol=1e-4)


def test_helion_updates_a_view_in_place_and_takes_numbers(mode):
    total, x = torch.zeros(2, 24, 128, device="tpu"), torch.randn(24, 128)
    for scale in (2.0, 3.0):
        assert_same(accumulate(total[1], moved(x), scale), 2 * x)
    assert_same(total, torch.stack([0 * x, 5 * x]))


def test_helion_within_a_compiled_graph(fresh_dynamo):
    total, x = torch.ones(24, 128, device="tpu"), torch.randn(24, 128)
    function = compiled(lambda total, x: accumulate(total, x.sin(), 3.0) + total)
    assert_same((function(total, moved(x)), total), (5 * x.sin() + 1, 3 * x.sin() + 1))


def test_helions_remote_copies_are_refused():
    with pytest.raises(NotImplementedError, match="remote copies"):
        helion.runtime.default_pallas_launcher(assert_same, (1,), moved(torch.ones(1)), _uses_remote_copy=True)
