"""`jax_op` over a mesh. The stand-in for a TPU cannot run Mosaic, so only the host takes the cases named remote_*."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed as dist
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P
from torch.tpu.pallas import get_pallas_mesh, jax_op

from tests import versions
from tests.ranks import chosen, job, registry
from tests.support import assert_same, compiled, counted

CASES, case = registry()


def shard_of(rank, dtype=torch.float32):
    return torch.randn(8, 128, generator=torch.Generator().manual_seed(rank)).to(dtype)


def ring_shift(mesh):
    """An op that gives each rank the block of the one before, but for the first, which gets none."""
    count = mesh.size

    def kernel(x, output, sent, received):
        own = jax.lax.axis_index("x")
        for other in range(count):
            pl.semaphore_signal(pltpu.get_barrier_semaphore(), device_id=(other,))
        pl.semaphore_wait(pltpu.get_barrier_semaphore(), count)
        copy = pltpu.make_async_remote_copy(x, output, sent, received, device_id=((own + 1) % count,))
        pl.when(own < count - 1)(copy.start)
        pl.when(own < count - 1)(copy.wait_send)
        pl.when(own > 0)(copy.wait_recv)

        @pl.when(own == 0)
        def _():
            output[...] = jnp.full(output.shape, pltpu.get_tpu_info().num_lanes, output.dtype)

    @jax_op("tests::shift", mesh=mesh, input_partition_specs=[("x",)])
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    def shift(x: jax.Array) -> jax.Array:
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
            compiler_params=pltpu.CompilerParams(collective_id=0),
        )(x)

    return shift


@case
def remote_copies(rank, count):
    shift = ring_shift(get_pallas_mesh("x"))
    for dtype in (torch.float32, torch.bfloat16):
        expected = shard_of(rank - 1, dtype) if rank else torch.full((8, 128), 128, dtype=dtype)
        assert_same(shift(shard_of(rank, dtype).to("tpu")), expected)


@case
def remote_ranks_that_disagree(rank, count):
    @jax_op("tests::scaled", mesh=get_pallas_mesh("x"), output_partition_specs=[None])
    def scaled(x: jax.Array, factor: int) -> jax.Array:
        return x * factor

    x = torch.tensor(2.0).to("tpu")
    with pytest.raises(dist.DistBackendError, match="other shapes or static arguments"):
        scaled(x, rank)
    assert scaled(x, 3).item() == 6


@case
def whole_arrays(rank, count):
    mesh = get_pallas_mesh(("x", "y"), (2, count // 2))
    specs = {"input_partition_specs": [P("x", "y"), None, ()], "output_partition_specs": [P(None, ("x", "y")), P()]}

    @jax_op("tests::sums", mesh=mesh, **specs)
    def sums(x: jax.Array, power: int, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (x**power).cumsum(0) + bias, x.max()

    shards = [shard_of(each) for each in range(count)]
    whole = torch.cat([torch.cat(shards[: count // 2], 1), torch.cat(shards[count // 2 :], 1)])
    expected = ((whole**2).cumsum(0) + 3).chunk(count, 1)[rank], whole.max()
    for mode in (torch.tpu.EagerMode.DEFER_NEVER, torch.tpu.EagerMode.DEFER_AND_FUSE):
        with torch.tpu.set_eager_mode(mode):
            # Neither a rank's own pending ops nor its tensors' layouts may reach the shared program.
            x = shard_of(rank).to("tpu")
            x = x.t().contiguous().t() if rank else x * 1
            actual = sums(x, 2, torch.tensor(3.0).to("tpu"))
            assert_same((actual[0] * 1 if rank else actual[0], actual[1]), expected, rtol=1e-5, atol=1e-5)


@case
def a_donated_shard_is_given_up(rank, count):
    specs = {"input_partition_specs": [P("x")], "output_partition_specs": [P("x")]}

    @jax_op("tests::doubled", mesh=get_pallas_mesh("x"), donate_argnums=0, **specs)
    def doubled(x: jax.Array) -> jax.Array:
        return x * 2

    x = shard_of(rank).to("tpu")
    before = torch.tpu.memory_allocated()
    result = doubled(x)
    assert_same(result, shard_of(rank) * 2)
    assert torch.tpu.memory_allocated() == before


@case
def positions_follow_the_group(rank, count):
    group, ranks = versions.new_group([*range(1, count), 0])
    for mesh, position in (
        (get_pallas_mesh("x"), rank),
        (get_pallas_mesh("x", process_group=group), ranks.index(rank)),
    ):

        @jax_op("tests::placed", mesh=mesh, input_partition_specs=P("x"))
        @jax.jit
        @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=(P("x"), P()))
        def placed(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return x + jax.lax.axis_index("x"), jax.lax.psum(x, "x")

        actual = placed(torch.tensor([10.0 * rank]).to("tpu"))
        assert [each.item() for each in actual] == [10 * rank + position, 10 * sum(ranks)]


def subgroups(rank, count):
    """Those that hold this rank, with its position: some that the other ranks leave alone, then two at once."""
    for lists in ([[count - 1, 0]], [list(range(1, count))], [list(range(first, count, 2))[::-1] for first in (0, 1)]):
        for group, ranks in [versions.new_group(ranks) for ranks in lists]:
            if rank in ranks:
                yield group, ranks, ranks.index(rank)


@case
def subgroups_have_meshes(rank, count):
    for group, ranks, position in subgroups(rank, count):
        specs = {"input_partition_specs": P("x"), "output_partition_specs": [P("x"), P()]}

        @jax_op("tests::in_group", mesh=get_pallas_mesh("x", process_group=group), **specs)
        def in_group(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.roll(x, 1), x

        @torch.tpu.distributed.spmd_safe
        def step(x, group=group):
            dist.all_reduce(total := x * 1, group=group)
            return in_group(x)[0] + total

        x = torch.tensor([float(rank)]).to("tpu")
        assert [each.tolist() for each in in_group(x)] == [[ranks[position - 1]], ranks]
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
            assert step(x).item() == ranks[position - 1] + sum(ranks)


@case
def remote_copies_in_a_subgroup(rank, count):
    for group, ranks, position in subgroups(rank, count):
        shift = ring_shift(get_pallas_mesh("x", process_group=group))
        expected = shard_of(ranks[position - 1]) if position else torch.full((8, 128), 128.0)
        assert_same(shift(shard_of(rank).to("tpu")), expected)


@case
def an_abstract_mesh_is_the_whole_job(rank, count):
    mesh = jax.sharding.AbstractMesh((2, count // 2), ("x", "y"))

    @jax_op("tests::abstract", mesh=mesh, input_partition_specs=P(("x", "y")))
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P(("x", "y")), out_specs=P(("x", "y")))
    def abstract(x: jax.Array) -> jax.Array:
        return jax.lax.psum(x, "x") + 100 * jax.lax.axis_index("x")

    row, column = divmod(rank, count // 2)
    assert abstract(torch.tensor([float(rank)]).to("tpu")).item() == 2 * column + count // 2 + 100 * row


@case
def fused_with_other_collectives(rank, count):
    @jax_op("tests::rolled", mesh=get_pallas_mesh("x"), input_partition_specs=P("x"), output_partition_specs=P("x"))
    def rolled(x: jax.Array) -> jax.Array:
        return jnp.roll(x, 1)

    @torch.tpu.distributed.spmd_safe
    def step(x):
        with torch.tpu.profiler.named_scope(f"rank {rank}"):
            dist.all_reduce(total := x * 1)
            return rolled(x * 2) + total

    x = torch.tensor([float(rank)]).to("tpu")
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE), counted() as growth:
        assert step(x).item() == 2 * ((rank - 1) % count) + sum(range(count))
    assert growth["launches"] == 1 or torch.tpu.runtime() == "host"
    assert compiled(lambda x: rolled(x * 2) + 1)(x).item() == 2 * ((rank - 1) % count) + 1
    for odd in (torch.zeros(0), torch.tensor([rank == 0]), torch.tensor([1j * rank])):
        gathered = [None] * count
        dist.all_gather_object(gathered, odd)
        assert_same(rolled(odd.to("tpu")), gathered[rank - 1])


if __name__ == "__main__":
    with job():
        for each in chosen(CASES):
            each(dist.get_rank(), dist.get_world_size())
