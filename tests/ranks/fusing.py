"""Which programs a job's collectives become, and that no rank can change them by itself."""

import contextlib
import io
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from systolic import _C
from systolic._diagnostics import explain
from tests import versions
from tests.ranks import chosen, job, registry
from tests.support import assert_same, counted

CASES, case = registry()
spmd_safe = torch.tpu.distributed.spmd_safe


def own_tensor():
    return torch.full((4, 3), dist.get_rank() + 1.0).to("tpu")


def total():
    return torch.full((4, 3), sum(range(dist.get_world_size() + 1)) * 1.0)


@contextlib.contextmanager
def collective_cuts():
    """Yields a list that, after the block, has the count of ops in each launch that had a collective."""
    counts = []
    with torch.tpu.explain() as explanation:
        yield counts
    shared = explain.shared_programs
    counts += [
        int(each.message.split()[2]) for each in explanation.entries if each.kind == "cut" and each.program in shared
    ]


def twice_reduced(x):
    y = functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
    return functional.all_reduce(y, "max", dist.group.WORLD) - 1


@case
def each_collective_is_a_program_by_default():
    for function in (twice_reduced, torch.compile(twice_reduced, fullgraph=True)):
        with collective_cuts() as cuts:
            assert_same(function(own_tensor()), 2 * total())
        assert cuts == [1, 1]


@case
def spmd_safe_makes_one_program():
    inside, outside = spmd_safe(torch.compile(twice_reduced)), torch.compile(spmd_safe(twice_reduced), fullgraph=True)
    for function in (spmd_safe(twice_reduced), inside, outside):
        function(x := own_tensor())
        with counted() as growth:
            result = function(x)
        assert (growth["launches"], growth["programs"]) == (1, 0)
        assert_same(result, 2 * total())


@case
def compiled_gradients_are_fused_too():
    @torch.compile(fullgraph=True)
    @spmd_safe
    def loss(x):
        return versions.functional_all_gather(x * 2, 0, dist.group.WORLD).square().sum()

    x = own_tensor().requires_grad_()
    with collective_cuts() as cuts:
        loss(x).backward()
    assert len(cuts) == 2
    assert min(cuts) > 1
    assert_same(x.grad, 8 * dist.get_world_size() * x.detach())


@case
def partial_cover_is_refused():
    with pytest.raises(RuntimeError, match="spmd_safe must cover the whole"):
        torch.compile(lambda x: spmd_safe(twice_reduced)(x).sin())(own_tensor())


@case
def a_collective_runs_though_its_result_is_dropped():
    def step(x):
        dist.all_reduce(x)
        return x if dist.get_rank() else None

    result = step(own_tensor())
    spmd_safe(lambda: dist.all_reduce(own_tensor()))()
    assert result is None or torch.equal(result.cpu(), total())
    assert_same(twice_reduced(own_tensor()), 2 * total())


@case
def one_rank_reads_prints_and_saves():
    def step(weight, x):
        y = x * 2
        if dist.get_rank() == 0:
            assert "2." in str(y)
            torch.save(y[1:].sum(), io.BytesIO())
        dist.all_reduce(y)
        weight += y

    for function in (step, spmd_safe(step)):
        weight, snapshots = torch.zeros(4, 3).to("tpu"), []
        for number in range(4):
            if dist.get_rank() == number % 2:
                snapshots.append((number, weight.clone()))
            function(weight, own_tensor())
        assert_same(weight, 8 * total())
        for number, snapshot in snapshots:
            assert_same(snapshot, 2 * number * total())


@case
def one_rank_has_seen_other_sizes():
    def step(x):
        dist.all_reduce(y := x.exp().sum(0))
        return y

    for length in range(2, 7) if dist.get_rank() == 0 else ():
        torch.zeros(length, 3, dtype=torch.int64).to("tpu").exp().sum(0).cpu()
    x = torch.zeros(9, 3, dtype=torch.int64).to("tpu")
    assert (_C.buffer_layout(x)[0][0] > 9) == (dist.get_rank() == 0)
    assert_same(spmd_safe(step)(x), torch.full((3,), 9.0 * dist.get_world_size()))


@case
def each_rank_slices_out_its_own_part():
    def step(x):
        part = x.chunk(dist.get_world_size())[dist.get_rank()] * 2
        return versions.functional_all_gather(part, 0, dist.group.WORLD) + 1

    x = torch.arange(24.0).view(8, 3)
    for function in (spmd_safe(step), torch.compile(spmd_safe(step), fullgraph=True)):
        assert_same(function(x.to("tpu")), 2 * x + 1)


@case
def the_handshake_fuses_only_graphs_that_agree():
    def uneven(x):
        return twice_reduced(x.abs() if dist.get_rank() else x)

    for stage in ("COMPILE_STAGE", "DISPATCH_STAGE"):
        os.environ["TORCH_TPU_SPMD_HANDSHAKE_STAGE"] = stage
        torch.compiler.reset()
        for function, expected in ((twice_reduced, 1), (uneven, 2)):
            compiled = torch.compile(function, fullgraph=True)
            compiled(own_tensor())
            with collective_cuts() as cuts:
                assert_same(compiled(own_tensor()), 2 * total())
            assert len(cuts) == expected + (stage == "DISPATCH_STAGE"), cuts

    # Only one rank recompiles.
    compiled = torch.compile(lambda x, flips: twice_reduced(x.flip(0) if flips else x), fullgraph=True)
    for flips in (False, dist.get_rank() == 1, False):
        assert_same(compiled(own_tensor(), flips), 2 * total())
    del os.environ["TORCH_TPU_SPMD_HANDSHAKE_STAGE"]


@case
def a_compiled_graph_may_hold_each_ranks_own_numbers():
    @torch.compile(fullgraph=True, dynamic=False)
    @spmd_safe
    def reduce(x, factor):
        return functional.all_reduce(x * factor, "sum", dist.group.WORLD)

    with collective_cuts() as cuts:
        assert_same(reduce(torch.ones(4, 3).to("tpu"), dist.get_rank() + 1), total())
    assert cuts == [2]


@case
def unequal_splits_in_a_compiled_graph():
    rank, count = dist.get_rank(), dist.get_world_size()

    @torch.compile(fullgraph=True)
    def swap(x):
        return functional.all_to_all_single(x + 1, [rank + 1] * count, list(range(1, count + 1)), dist.group.WORLD) * 2

    sent = torch.full((sum(range(count + 1)),), float(rank), device="tpu")
    assert_same(swap(sent), 2 * torch.arange(1.0, count + 1).repeat_interleave(rank + 1))


@case
def a_script_for_cuda_selects_its_local_rank():
    torch.tpu.set_device(local_rank := int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(local_rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(local_rank), device_ids=[local_rank])
    model(own_tensor().to(torch.device("tpu", local_rank))).sum().backward()
    model(own_tensor().cpu()).sum().backward()
    assert_same(model.module.weight.grad, 8 * total()[:1] / dist.get_world_size())


if __name__ == "__main__":
    with job(device_id=int(os.environ["LOCAL_RANK"])), torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        for each in chosen(CASES):
            torch.compiler.reset()
            each()
