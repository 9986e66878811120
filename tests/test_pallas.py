"""torch.tpu.pallas, with kernels of our own and JAX's."""

import base64
import json
import re

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import flash_attention, paged_attention
from jax.interpreters import mlir
from jaxlib.mlir import ir
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.tpu.pallas import get_pallas_mesh, jax_op

from systolic import _C, testing
from systolic._offline import tracing
from systolic.recording import Recording
from tests import versions
from tests.ranks.kernels import ring_shift
from tests.support import assert_same, compiled, counted, donors_in, for_each_target, moved, needs_libtpu, programs_in


def blockwise(kernel, *arrays, rows=8):
    block = pl.BlockSpec((rows, 128), lambda row: (row, 0))
    shape = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    return pl.pallas_call(
        kernel, shape, grid=(len(arrays[0]) // rows,), in_specs=[block] * len(arrays), out_specs=block
    )(*arrays)


@jax_op("tests::scaled_square")
def scaled_square(x: jax.Array, scale: float = 2.0, shift: jax.Array | None = None) -> jax.Array:
    def kernel(x, output):
        output[...] = x[...] * x[...] * scale

    return blockwise(kernel, x) + (0 if shift is None else shift)


def save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


scaled_square.register_autograd(
    lambda ctx, grad: (2 * ctx.scale * ctx.saved_tensors[0] * grad, None, None), setup_context=save
)


@jax_op("tests::flash")
def flash(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return flash_attention.flash_attention(query, key, value, causal=True, sm_scale=128**-0.5)


@jax_op("tests::paged")
def paged(query: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, pages: jax.Array) -> jax.Array:
    return paged_attention.paged_attention(query, keys, values, lengths, pages, pages_per_compute_block=2)


def test_a_kernel_with_static_and_optional_arguments(mode):
    x = torch.randn(128, 16).t()
    assert_same(scaled_square(moved(x)), 2 * x * x)
    assert_same(scaled_square(moved(x), 3.0, moved(x[0])) + scaled_square(moved(x), 4.0), 7 * x * x + x[0])
    assert_same(scaled_square(testing.upload_padded(x, [0])), 2 * x * x)


def test_it_is_part_of_a_compiled_program_and_has_its_gradient(fresh_dynamo):
    function = compiled(lambda x: scaled_square(x.sin()).sum())
    for rows in (8, 16):
        x = torch.randn(rows, 128, requires_grad=True)
        function(own := moved(x))
        with counted() as growth:
            loss = function(own)
        assert growth["launches"] == 1
        assert_same(torch.autograd.grad(loss, own), torch.autograd.grad((2 * x.sin() ** 2).sum(), x))


def test_a_tpu_gets_mosaic_and_the_host_plain_stablehlo():
    x = torch.empty(8, 128, device="meta")
    assert "custom_call" not in Recording(scaled_square, x).stablehlo
    assert "tpu_custom_call" in _C.Recorded(lambda each: [scaled_square(*each)], [x]).stablehlo(_C.PRINT_FOR_TPU)


def test_donation_and_several_results(mode, fresh_dynamo):
    @jax_op("tests::update", donate_argnums=0 if mode is torch.tpu.EagerMode.DEFER_AND_FUSE else [-3])
    def update(cache: jax.Array, row: jax.Array, place: int) -> tuple[jax.Array, jax.Array]:
        return cache.at[place].set(row), row.argmax()

    with torch.tpu.explain() as explanation:
        actual = moved(update(*moved((torch.zeros(5, 3), torch.arange(3.0))), 1 + mode.value), "cpu")
    assert (actual[0][1 + mode.value].tolist(), actual[0].sum(), actual[1]) == ([0, 1, 2], 3, 2)
    assert "5x3xf32" in donors_in("".join(programs_in(explanation)))


def test_jaxs_flash_attention():
    inputs = [torch.randn(1, 2, 256, 128) for _ in range(3)]
    assert_same(flash(*moved(inputs)), F.scaled_dot_product_attention(*inputs, is_causal=True), rtol=1e-4, atol=1e-4)


def paged_inputs():
    torch.manual_seed(0)
    tables = torch.tensor([50, 9], dtype=torch.int32), torch.randperm(8, dtype=torch.int32).view(2, 4)
    return torch.randn(2, 8, 128) / 11, torch.randn(1, 8, 16, 128), torch.randn(1, 8, 16, 128), *tables


def test_jaxs_paged_attention():
    query, keys, values, lengths, pages = inputs = paged_inputs()
    keys, values = (each[0, pages.long()].flatten(1, 2) for each in (keys, values))
    expected = F.scaled_dot_product_attention(query, keys, values, torch.arange(64) < lengths.view(2, 1, 1), scale=1)
    assert_same(paged(*moved(inputs)), expected, rtol=2e-2, atol=2e-2)


def test_a_kernel_that_only_the_host_can_run_says_why():
    @jax_op("tests::odd_blocks")
    def odd_blocks(x: jax.Array) -> jax.Array:
        return blockwise(lambda x, output: output.__setitem__(..., -x[...]), x, rows=3)

    x = torch.ones(6, 128)
    with pytest.warns(UserWarning, match="cannot be lowered for a TPU: .*divisible by 8"):
        assert_same(odd_blocks(moved(x)), -x)
    with pytest.raises(RuntimeError, match="divisible by 8"):
        _C.Recorded(lambda each: [odd_blocks(*each)], [x]).stablehlo(_C.PRINT_FOR_TPU)


def test_what_makes_no_sense_is_named():
    def annotated(x: jax.Array, count: int) -> jax.Array:
        return jnp.tile(x, count)

    with pytest.raises(ValueError, match="library::op"):
        jax_op("plain", annotated)
    with pytest.raises(TypeError, match="parameter x needs an annotation"):
        jax_op("tests::bare", lambda x: x)
    for place in (1, -1, -3):
        with pytest.raises(ValueError, match=f"donate_argnums holds {place}"):
            jax_op("tests::tiled", annotated, donate_argnums=[place])
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax_op("tests::tiled", annotated)(torch.arange(3, device="tpu"), 2)


@for_each_target("v5e-1")
def test_compilers_accept_the_kernels(target):
    attention = [torch.empty(1, 2, 256, 128)] * 3
    for kernel, inputs in ((scaled_square, [torch.empty(16, 128)]), (flash, attention), (paged, paged_inputs())):
        assert torch.tpu.offline.compile(kernel, inputs, target).fits


@pytest.fixture
def four_ranks():
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [[0, 1, 2, 3], [3, 1]])
def test_remote_copies_lower_to_one_program_for_the_group(four_ranks, ranks):
    group, _ = versions.new_group(ranks)
    shift, x = ring_shift(get_pallas_mesh("x", process_group=group)), torch.empty(8, 128, device="meta")
    recorded = tracing.trace(lambda x: shift(x.sin()), [x], {}).recorded
    text = recorded.stablehlo(_C.PRINT_LOCATED)
    with pytest.raises(RuntimeError, match="the host simulates it at each call"):
        recorded.stablehlo(_C.PRINT_PLAIN)
    assert recorded.device_count() == 4
    assert re.search(rf"^#\w+ = {len(ranks)}\b", text, re.MULTILINE)
    calls = []
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        assert module.operation.verify()
        module.operation.walk(lambda each: calls.append(each) or ir.WalkResult.ADVANCE)
        (call,) = (each for each in calls if each.name == "stablehlo.custom_call")
        assert call.attributes["call_target_name"].value == "tpu_custom_call"
        assert [str(each.type) for each in (*call.operands, *call.results)] == ["tensor<8x128xf32>"] * 2
        assert call.parent.name == "sdy.manual_computation"
        config = json.loads(call.attributes["backend_config"].value)["custom_call_config"]
    assert (config["has_communication"], config["collective_id"]) == (True, 0)
    body = base64.b64decode(config["body"])
    assert b"enqueue_dma" in body
    assert b"test_pallas" not in body, "the caller's lines would make the ranks' programs differ"
    assert re.search(rf'sdy.mesh @\w+ = <\["x"={len(ranks)}\]>', text)


@needs_libtpu
def test_libtpu_accepts_remote_copies(four_ranks):
    assert torch.tpu.offline.compile(ring_shift(get_pallas_mesh("x")), [torch.empty(8, 128)], "v5e-4").fits


def test_a_mesh_needs_a_job():
    with pytest.raises(RuntimeError, match="init_process_group"):
        get_pallas_mesh("x")


def test_a_mesh_or_a_spec_that_makes_no_sense(four_ranks):
    def doubled(x: jax.Array) -> jax.Array:
        return 2 * x

    mesh = get_pallas_mesh(("x", "y"), (2, 2))
    assert [[each.id for each in row] for row in mesh.devices] == [[0, 1], [2, 3]]
    for arguments, message in (
        (("x", (3,)), "has 3 devices"),
        ((("x", "y"),), "size for each"),
        ((("x", "x"), (2, 2)), "distinct"),
        (("x", (4,), dist.new_group([0, 1])), "the group has 2"),
        (("x", None, dist.new_group([0, 2])), "rank 1 is not in"),
    ):
        with pytest.raises(ValueError, match=message):
            get_pallas_mesh(*arguments)
    stale = get_pallas_mesh("x", process_group=(pair := dist.new_group([1, 3])))
    dist.destroy_process_group(pair)
    for options, message in (
        ({"mesh": None, "input_partition_specs": [("x",)]}, "need a mesh"),
        ({"mesh": jax.make_mesh((1,), ("x",))}, "must come from"),
        ({"input_partition_specs": [("z",)]}, "the mesh's axes"),
        ({"input_partition_specs": ["x"]}, "a tuple for each array"),
        ({"input_partition_specs": [(), ()]}, "but has 2"),
        ({"input_partition_specs": [("x", "y")]}, "more dimensions"),
        ({}, "needs output_partition_specs"),
        ({"output_partition_specs": [(), ()]}, "1 results, but 2"),
        ({"output_partition_specs": [("x",)]}, "evenly"),
        ({"output_partition_specs": [()]}, "tpu_dist"),
        ({"mesh": jax.sharding.AbstractMesh((2,), ("x",)), "output_partition_specs": [()]}, "is for 2 ranks"),
        ({"mesh": stale, "output_partition_specs": [()]}, "no process group has"),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            jax_op("tests::doubled", doubled, **{"mesh": mesh} | options)(torch.ones(3).to("tpu"))


@jax_op("tests::float4_values")
def float4_values(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    values = x.astype(jnp.float32)
    return values, (-values[:, :count]).astype(x.dtype)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_function_sees_each_float4_as_two_numbers(wrap):
    packed = torch.tensor([[0x10, 0x32], [0xD4, 0x7E]], dtype=torch.uint8)
    x = packed.view(torch.float4_e2m1fn_x2).to("tpu")
    values, negated = wrap(lambda x: float4_values(x, 4))(x)
    assert values.tolist() == [[0, 0.5, 1, 1.5], [2, -3, -4, 6]]
    assert negated.dtype == x.dtype
    assert_same(negated.view(torch.uint8), packed ^ 0x88)
    with pytest.raises(ValueError, match="even last dimension"):
        float4_values(x, 3)
