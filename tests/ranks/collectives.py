"""Each collective against its definition, in Strict, DeferAndFuse, and fused with the ops around it."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from systolic import testing
from tests import versions
from tests.ranks import chosen, job, registry
from tests.support import assert_same

CASES, case = registry()
REDUCTIONS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Members:
    """A group, and data of which every member knows every other's."""

    def __init__(self, group):
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.ranks = dist.get_process_group_ranks(group)

    def data(self, *shape, dtype=torch.float32):
        """A tensor for each member, and this one's on the device."""
        generator = torch.Generator().manual_seed(len(shape))
        parts = [torch.randint(-3, 4, shape, generator=generator) for _ in range(self.size)]
        if dtype.is_complex:
            parts = [part + 1j * part.square() for part in parts]
        parts = [part.to(dtype) for part in parts]
        return parts, parts[self.rank].to("tpu")

    def empty(self, *shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="tpu")


def strided(tensor):
    """The same values, transposed within a larger storage."""
    return torch.zeros(*tensor.shape[::-1], 2, device="tpu")[..., 1].T.copy_(tensor)


@case
def each_reduction(m):
    for name, combine in REDUCTIONS.items():
        for dtype in (
            torch.int64,
            torch.uint8,
            torch.bool,
            *(() if name[0] == "B" else (torch.float32, torch.bfloat16)),
        ):
            parts, own = m.data(m.size, 5, dtype=dtype)
            scattered, expected = m.empty(5, dtype=dtype), functools.reduce(combine, parts)
            versions.reduce_scatter_single(scattered, own, getattr(ReduceOp, name), m.group)
            dist.all_reduce(own, getattr(ReduceOp, name), m.group)
            assert_same((own, scattered), (expected, expected[m.rank]), rtol=0, atol=0)
    parts, own = m.data(3, 5)
    dist.all_reduce(own, ReduceOp.AVG, m.group)
    assert_same(own, sum(parts) / m.size)
    for factor in (0.5, torch.tensor([0.5], device="tpu")):
        parts, own = m.data(3, 5)
        dist.all_reduce(own, dist._make_nccl_premul_sum(factor), m.group)
        assert_same(own, sum(parts) / 2)


@case
def each_dtype(m):
    small = (torch.int8, torch.int16, torch.uint16, torch.float16, torch.float8_e4m3fn)
    for dtype in (*small, torch.int32, torch.uint32, torch.uint64, torch.float64, torch.complex32, torch.complex64):
        parts, own = m.data(4, dtype=dtype)
        gathered, sent = m.empty(m.size, 4, dtype=dtype), own.clone()
        versions.all_gather_single(gathered, own, m.group)
        dist.broadcast(sent, m.ranks[-1], m.group)
        dist.all_reduce(own, group=m.group)
        wide = torch.int64 if not (dtype.is_floating_point or dtype.is_complex) else torch.complex128
        with warnings.catch_warnings(action="ignore"):
            total = sum(part.to(wide) for part in parts).to(dtype)
        for actual, expected in ((gathered, torch.stack(parts)), (sent, parts[-1]), (own, total)):
            assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8)), dtype
    largest = torch.tensor([2**64 - 1 if m.rank else 1], dtype=torch.uint64).to("tpu")
    dist.all_reduce(largest, ReduceOp.MAX, m.group)
    assert largest.item() == (2**64 - 1 if m.size > 1 else 1)


@case
def broadcast_keeps_every_bit(m):
    special = torch.tensor([-0.0, 0.0, float("nan"), -float("inf"), 1e-40, 1.5])
    for sent in (special, special.bfloat16(), special.double(), special > 0, special.view(torch.float4_e2m1fn_x2)):
        own = (sent if m.rank == 0 else torch.ones_like(sent.view(torch.uint8)).view(sent.dtype)).to("tpu")
        dist.broadcast(own, m.ranks[0], m.group)
        assert torch.equal(own.cpu().view(torch.uint8), sent.view(torch.uint8)), sent.dtype


@case
def broadcast_and_scatter_of_16_bits(m):
    # The host plugin drops the payload of a bfloat16 NaN in any slice or concatenation, so these NaNs have none.
    patterns = torch.tensor([-0x8000, 0x7FC0, -0x40, 1, 0x7F80, 0, 0x1234], dtype=torch.int16)
    for dtype in (torch.bfloat16, torch.float16, torch.int16):
        for shape in ((), (0,), (7,), (3, 3), (2, 3)):
            count = m.size * torch.Size(shape).numel()
            bits = patterns.repeat(count)[:count].view(m.size, *shape)
            whole = (bits if m.rank == 0 else ~bits).view(dtype).to("tpu")
            own, part = whole[0].clone(), torch.empty(shape, dtype=dtype, device="tpu")
            dist.broadcast(own, m.ranks[0], m.group)
            dist.scatter(part, list(whole) if m.rank == 0 else None, m.ranks[0], m.group)
            assert_same([each.cpu().view(torch.int16) for each in (own, part)], [bits[0], bits[m.rank]])


@case
def scalars_and_empty_tensors(m):
    for shape in ((), (0,), (2, 0)):
        parts, own = m.data(*shape)
        gathered = [m.empty(*shape) for _ in parts]
        dist.all_gather(gathered, own, m.group)
        dist.all_reduce(own, group=m.group)
        assert_same((gathered, own), (parts, sum(parts)))


@case
def views_and_parameters(m):
    parts, own = m.data(m.size * 2, 3)
    whole = torch.zeros(m.size * 2, 6, device="tpu")
    whole[:, ::2] = own
    dist.all_reduce(whole[:, ::2], group=m.group)
    assert_same((whole[:, ::2], whole[:, 1::2]), (sum(parts), torch.zeros_like(parts[0])))
    gathered, scattered, swapped = (strided(m.empty(rows, 3)) for rows in (2 * m.size**2, 2, 2 * m.size))
    versions.all_gather_single(gathered, strided(own), m.group)
    versions.reduce_scatter_single(scattered, strided(own), group=m.group)
    dist.all_to_all_single(swapped, strided(own), group=m.group)
    assert_same(gathered, torch.cat(parts))
    assert_same(scattered, sum(parts).chunk(m.size)[m.rank])
    assert_same(swapped, torch.cat([part.chunk(m.size)[m.rank] for part in parts]))
    # The input lies within the output, as FSDP has it.
    gathered.zero_().chunk(m.size)[m.rank].copy_(own)
    versions.all_gather_single(gathered, gathered.chunk(m.size)[m.rank], m.group)
    assert_same(gathered, torch.cat(parts))
    weight = torch.nn.Parameter(own)
    dist.broadcast(weight, m.ranks[0], m.group)
    assert_same(weight, parts[0])


@case
def lists(m):
    parts, own = m.data(2, 3)
    gathered = [m.empty(2, 3) for _ in parts]
    dist.all_gather(gathered, own, m.group)
    assert_same(gathered, parts)
    parts, own = m.data(m.size, 3)
    scattered, swapped = m.empty(3), [m.empty(3) for _ in parts]
    dist.reduce_scatter(scattered, list(own), ReduceOp.MAX, m.group)
    dist.all_to_all(swapped, list(own), m.group)
    assert_same((scattered, swapped), (torch.stack(parts).amax(0)[m.rank], [part[m.rank] for part in parts]))


@case
def rooted(m):
    for root in {0, m.size - 1}:
        is_root, (parts, own) = m.rank == root, m.data(m.size, 3)
        gathered, scattered = [m.empty(m.size, 3) for _ in parts], m.empty(3)
        dist.gather(own, gathered if is_root else None, m.ranks[root], m.group)
        dist.scatter(scattered, list(own) if is_root else None, m.ranks[root], m.group)
        dist.reduce(own, m.ranks[root], ReduceOp.MIN, m.group)
        assert_same((scattered, own), (parts[root][m.rank], torch.stack(parts).amin(0) if is_root else parts[m.rank]))
        if is_root:
            assert_same(gathered, parts)


@case
def coalesced(m):
    (first, x), (second, y) = m.data(m.size * 2), m.data(m.size, 3)
    gathered, scattered = [m.empty(m.size, *each.shape) for each in (x, y)], [m.empty(2), m.empty(1, 3)]
    with dist._coalescing_manager(m.group, x.device, async_ops=True) as manager:
        for output, own in zip(gathered, (x, y), strict=True):
            versions.all_gather_single(output, own, m.group)
    manager.wait()
    with dist._coalescing_manager(m.group):
        for output, own in zip(scattered, (x, y), strict=True):
            versions.reduce_scatter_single(output, own, group=m.group)
    listed = [[torch.empty_like(x), torch.empty_like(y)] for _ in first]
    with warnings.catch_warnings(action="ignore"):
        dist.all_gather_coalesced(listed, [x, y], m.group)
        dist.all_reduce_coalesced([x, y], group=m.group)
    assert_same(gathered, [torch.stack(first), torch.stack(second)])
    assert_same(scattered, [sum(parts).chunk(m.size)[m.rank] for parts in (first, second)])
    assert_same(listed, [list(pair) for pair in zip(first, second, strict=True)])
    assert_same([x, y], [sum(first), sum(second)])


@case
def asynchronous(m):
    parts, own = m.data(4)
    other = own * 2
    works = [dist.all_reduce(each, group=m.group, async_op=True) for each in (own, other)]
    doubled = works[1].get_future().then(lambda future: future.value()[0] + 0)
    assert all(work.wait() for work in reversed(works))
    assert_same((own, doubled.wait()), (sum(parts), 2 * sum(parts)))
    assert all(work.is_completed() for work in works)
    dist.barrier(m.group, async_op=True).wait()
    dist.barrier(m.group)


@case
def functional_forms(m):
    parts, own = m.data(m.size, 2 * m.size)
    assert_same(functional.all_reduce(own, "avg", m.group) + 0, sum(parts) / m.size)
    assert_same(versions.functional_all_gather(own, 1, m.group) + 0, torch.cat(parts, 1))
    assert_same(versions.functional_reduce_scatter(own, "sum", 1, m.group) + 0, sum(parts).chunk(m.size, 1)[m.rank])
    assert_same(functional.all_to_all_single(own, None, None, m.group) + 0, torch.stack(parts)[:, m.rank])


@case
def along_a_dimension(m):
    parts, own = m.data(2, 3, m.size)
    assert_same(torch.tpu.ops.all_gather_dim(own, -2, m.group), torch.cat(parts, 1))
    assert_same(torch.tpu.ops.reduce_scatter_dim(own, 2, m.group, "max"), torch.stack(parts).amax(0)[..., m.rank, None])


@case
def ragged_rows(m):
    def size(sender, receiver):
        return (sender + 2 * receiver) % 3

    parts, own = m.data(2 * m.size, 3)
    ranks, output = range(m.size), torch.full((2 * m.size + 1, 3), 9.0)
    vectors = [[2 * to for to in ranks], [size(m.rank, to) for to in ranks], [2 * m.rank + 1] * m.size]
    vectors = torch.tensor([*vectors, [size(of, m.rank) for of in ranks]], dtype=torch.int32).to("tpu")
    inputs = (own.requires_grad_(), output.to("tpu").requires_grad_())
    result = torch.tpu.ops.ragged_all_to_all(*inputs, *vectors, m.group.group_name)
    gradients = torch.autograd.grad(result, inputs, torch.full(result.shape, m.rank + 1.0).to("tpu"))
    expected = [torch.zeros_like(parts[0]), torch.full(result.shape, m.rank + 1.0)]
    for peer in ranks:
        rows = slice(2 * peer + 1, 2 * peer + 1 + size(peer, m.rank))
        output[rows], expected[1][rows] = parts[peer][2 * m.rank :][: size(peer, m.rank)], 0
        expected[0][2 * peer :][: size(m.rank, peer)] = peer + 1
    assert_same((result, *gradients), (output, *expected))


@case
def apart_unequal_parts(m):
    def part(sender, receiver):
        return torch.full(((sender + 2 * receiver) % 3, 2), 10.0 * sender + receiver)

    sent, expected = [part(m.rank, to) for to in range(m.size)], [part(of, m.rank) for of in range(m.size)]
    received = m.empty(*torch.cat(expected).shape)
    dist.all_to_all_single(received, torch.cat(sent).to("tpu"), [*map(len, expected)], [*map(len, sent)], m.group)
    listed = [m.empty(*each.shape) for each in expected]
    dist.all_to_all(listed, [each.to("tpu") for each in sent], m.group)
    assert_same((received, listed), (torch.cat(expected), expected))

    parts = [part(of, 1) for of in range(m.size)]
    gathered, scattered = [m.empty(*each.shape) for each in parts], m.empty(*parts[m.rank].shape)
    dist.all_gather(gathered, parts[m.rank].to("tpu"), m.group)
    dist.reduce_scatter(scattered, gathered, group=m.group)
    assert_same((gathered, scattered), (parts, parts[m.rank] * m.size))


@case
def apart_inputs_in_other_layouts(m):
    parts, own = m.data(5, 3)
    if m.rank == 0:
        own = testing.upload_padded(parts[0], [0])
        assert testing.buffer_extents(own) == (128, 3)
    own = strided(own) if m.rank == 1 else own
    dist.all_reduce(own, group=m.group)
    assert_same(own, sum(parts))


@case
def apart_point_to_point(m):
    if m.size == 1:
        return
    parts, own = m.data(2, 3)
    after, before = m.ranks[(m.rank + 1) % m.size], m.ranks[m.rank - 1]
    first, second = strided(m.empty(2, 3)), m.empty(2, 3)
    ring = [(dist.isend, own, after, 0), (dist.isend, -own, after, 1), (dist.irecv, second, before, 1)]
    ring.append((dist.irecv, first, before, 0))
    works = dist.batch_isend_irecv([dist.P2POp(op, x, peer, m.group, tag) for op, x, peer, tag in ring])
    own.zero_()
    for work in works:
        work.wait()
    assert_same((first, second), (parts[m.rank - 1], -parts[m.rank - 1]))
    if m.group is dist.group.WORLD and m.rank < 2:
        pair = [torch.full((length,), float(m.rank)).to("tpu") for length in (2, 3)]
        (torch.tpu.ops.send if m.rank else torch.tpu.ops.recv)(pair, 1 - m.rank, 5)
        assert_same(pair, [torch.ones(2), torch.ones(3)])
    if m.rank:
        dist.send(torch.tensor(dist.get_rank(), device="tpu"), m.ranks[0], m.group)
    senders = []
    for _ in range(m.size - 1 if m.rank == 0 else 0):
        received = m.empty(dtype=torch.int64)
        senders.append(dist.recv(received, group=m.group))
        assert senders[-1] == received.item()
    assert m.rank or sorted(senders) == sorted(m.ranks[1:])


@case
def apart_receives_that_are_not_waited_for(m):
    if m.size == 1:
        return
    parts, own = m.data(3)
    after, before = m.ranks[(m.rank + 1) % m.size], m.ranks[m.rank - 1]
    dropped, batched, promised = (m.empty(3).zero_() for _ in range(3))
    dist.irecv(dropped, before, m.group)
    dist.send(own, after, m.group)
    torch.tpu.synchronize()
    assert_same(dropped, parts[m.rank - 1])
    ring = [dist.P2POp(dist.irecv, batched, before, m.group), dist.P2POp(dist.isend, own, after, m.group)]
    dist.batch_isend_irecv(ring)[-1].wait()
    assert_same(batched, parts[m.rank - 1])
    future = dist.irecv(promised, before, m.group).get_future()
    dist.send(own, after, m.group)
    assert_same(future.wait(), [parts[m.rank - 1]])


@case
def apart_objects(m):
    things = [{"rank": rank, "text": "x" * 7 * rank} for rank in range(m.size)]
    gathered, at_root, scattered, broadcast = [None] * m.size, [None] * m.size, [None], [things[m.rank]]
    dist.all_gather_object(gathered, things[m.rank], m.group)
    dist.gather_object(things[m.rank], None if m.rank else at_root, m.ranks[0], m.group)
    dist.scatter_object_list(scattered, None if m.rank else things, m.ranks[0], m.group)
    dist.broadcast_object_list(broadcast, m.ranks[-1], m.group)
    assert (gathered, scattered, broadcast) == (things, [things[m.rank]], [things[-1]])
    assert m.rank or at_root == things
    if m.rank == 1:
        dist.send_object_list(things, m.ranks[0], m.group)
    elif m.rank == 0 and m.size > 1:
        dist.recv_object_list(received := [None] * m.size, m.ranks[1], m.group)
        assert received == things


@case
def apart_bad_arguments(m):
    if m.size == 1:
        return
    parts, own = m.data(m.size + 1)
    group, wide = {"group": m.group}, m.empty(m.size, m.size + 1, dtype=torch.float64)
    mistakes = {
        "band is not defined for float32": lambda: dist.all_reduce(own, ReduceOp.BAND, **group),
        f"must hold {m.size} parts": lambda: versions.all_gather_single(m.empty(1), own, **group),
        "must have one dtype": lambda: versions.all_gather_single(wide, own, **group),
        "a tensor for each of the": lambda: dist.all_gather([own], own, **group),
        "root must be a rank": lambda: dist.broadcast(own, group_src=m.size, **group),
        "must be another rank": lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, own, dist.get_rank(), m.group)]),
        "must split dimension 0": lambda: dist.all_to_all_single(own, own, **group),
        "sends 1 elements to group rank 0, which expects 2": lambda: dist.all_to_all(
            [m.empty(2) for _ in parts], [m.empty(1) for _ in parts], **group
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
    dist.all_reduce(own, **group)
    assert_same(own, sum(parts))


def sub_groups():
    """The world's halves by parity, backwards, then irregular groups: one of them does not divide it."""
    count = dist.get_world_size()
    lists = [list(range(count))[first::2][::-1] for first in (0, 1)]
    lists += [[3, 0], [2, 0, 1]] if count == 4 else []
    groups = [versions.new_group(ranks)[0] for ranks in lists]
    return [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]


def main():
    modes, world = torch.tpu.EagerMode, Members(dist.group.WORLD)
    others = list(map(Members, sub_groups()))
    for each in chosen(CASES):
        each(world)
        with torch.tpu.set_eager_mode(modes.DEFER_AND_FUSE):
            for members in (world, *others):
                each(members)
            # The others have ops that differ from rank to rank.
            if not each.__name__.startswith("apart") and each not in (rooted, broadcast_keeps_every_bit):
                torch.tpu.distributed.spmd_safe(each)(world)
    assert torch.tpu.stats()["fallbacks"] == 0


if __name__ == "__main__":
    with job(None):
        main()
