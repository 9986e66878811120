"""Programs for a part of a slice, on the strict plugin, which hangs unless every assigned device comes."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

from systolic import testing
from tests import strict_controls, versions
from tests.ranks import chosen, registry
from tests.ranks.faults import fails
from tests.support import assert_same, counted

CASES, case = registry()
PATIENCE = datetime.timedelta(minutes=2)
FUSE = torch.tpu.EagerMode.DEFER_AND_FUSE


def group_among(*lists, timeout=PATIENCE):
    """This rank's group and its members."""
    groups = [versions.new_group(ranks, timeout=timeout) for ranks in lists]
    return next((each for each in groups if dist.get_rank() in each[1]), (None, None))


def gathered(x, group):
    versions.all_gather_single(result := x.new_empty(dist.get_world_size(group) * len(x)), x, group)
    return result


def own_number():
    return torch.tensor([float(dist.get_rank())]).to("tpu")


@torch.tpu.distributed.spmd_safe
def gathered_in_turn(x, *groups):
    for group in groups:
        x = gathered(x + 1, group)
    return x


@case
def lone_groups():
    """The plugin has the ranks backwards, in two columns of chips; on a v7, the two devices of a chip are adjacent."""
    boxes = {"v7": [[0, 1], [3, 2]]}.get(os.environ["STRICT_TPU_CHIP"], [[0, 1], [3, 2], [2, 0]])
    for size, ranks in enumerate(([0, 1], [3, 2], [2, 0], [0, 3], [2, 0, 1]), 1):
        group, _ = group_among(ranks)
        if group:
            grown = strict_controls.calls()
            assert gathered(own_number().repeat(size), group)[::size].tolist() == ranks
            assert grown("subslice_loads") == (ranks in boxes and "NO_BOXES" not in os.environ)


@case
def boxes_share_an_executable():
    group, ranks = group_among([0, 1], [2, 3])
    x = torch.full((17,), dist.get_rank()).to("tpu")
    dist.barrier()
    for turn in (0, 2):
        if ranks[0] == turn:
            with counted() as growth:
                assert gathered(x, group).tolist()[::17] == ranks
            assert growth["compiles"] <= (turn == 0)
        dist.barrier()


@case
def ranks_share_an_executable():
    x = own_number()
    for turn in range(dist.get_world_size()):
        if dist.get_rank() == turn:
            with counted() as growth:
                assert_same(x.sinh(), torch.tensor([float(turn)]).sinh())
            assert growth["compiles"] <= (os.environ["LOCAL_RANK"] == "0")
        dist.barrier()


@case
def siblings_that_no_rank_could_guess():
    for rows, columns in (
        (([0, 3], [1, 2]), ([0, 1], [3, 2])),
        (([0, 1], [3, 2]), ([2, 0], [1, 3])),
        (([0, 1], [2, 3]), ([2, 0], [1, 3])),
    ):
        (row, _), (column, members) = group_among(*rows), group_among(*columns)
        expected = [rank + 2 for member in members for each in rows if member in each for rank in each]
        for _ in range(2):
            with torch.tpu.set_eager_mode(FUSE), counted() as growth:
                assert gathered_in_turn(own_number(), row, column).tolist() == expected
            assert growth["launches"] == 1
            # One rank loses its programs, which the others cannot know.
            if dist.get_rank() == 1:
                testing.forget_programs()


@case
def a_stage_mixes_groups_while_the_others_wait():
    (forwards, _), (backwards, _) = group_among([2, 3]), group_among([3, 2])
    if forwards:
        with torch.tpu.set_eager_mode(FUSE):
            assert gathered_in_turn(own_number(), forwards, backwards).tolist() == [4, 5, 4, 5]
    dist.barrier()


@case
def a_sibling_is_missing():
    short = datetime.timedelta(seconds=3)
    (row, _), (column, _) = group_among([1, 0], [3, 2], timeout=short), group_among([0, 2], [3, 1], timeout=short)
    if dist.get_rank() != 3:
        with fails("timed out|is lost"), torch.tpu.set_eager_mode(FUSE):
            gathered_in_turn(own_number().repeat(3), row, column).tolist()
    dist.barrier()
    assert gathered(own_number(), None).tolist() == [0, 1, 2, 3]


@case
def sends_stay_on_the_device():
    is_direct, rank = "NO_COPIES" not in os.environ, dist.get_rank()
    data = torch.arange(15.0).reshape(5, 3)
    sent = [data.to("tpu").cos(), data.to("tpu").T, testing.upload_padded(data, [0]), data[:0].to("tpu")]
    sent += [data.to("tpu", dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex64, torch.int64)]
    expected = [each.cpu() for each in sent]
    received = [torch.zeros_like(each.flatten()) for each in sent]
    torch.tpu.synchronize()
    grown = strict_controls.calls()
    if rank % 2:
        for work in [dist.irecv(each, rank - 1) for each in received]:
            work.wait()
        assert (grown("uploads") == 0) == is_direct
        assert_same(received, [each.flatten() for each in expected], rtol=0, atol=0)
        return
    # Nothing that the device has been asked for can end, so a send that waited for its tensor would never return.
    with strict_controls.held("launches", "downloads", "sends"):
        sent[0] = sent[0] * 1
        works = [dist.isend(each, rank + 1) for each in sent]
        for each in sent:
            each.zero_()
        assert not works[0].is_completed()
    for work in works:
        work.wait()
    assert (grown("sends"), grown("downloads")) == ((7, 0) if is_direct else (0, 7))


@case
def a_send_that_never_ends():
    rank = dist.get_rank()
    group, _ = group_among([1, 0], timeout=datetime.timedelta(seconds=2))
    if group:
        x = own_number()
        store = dist.distributed_c10d._get_default_store()
        with strict_controls.held("downloads", "sends"):
            with pytest.raises(dist.DistBackendError, match=f"rank {1 - rank}"):
                (dist.recv if rank else dist.send)(x, 1 - rank, group)
            store.set(f"failed {rank}", "")
            store.wait([f"failed {1 - rank}"])
        assert x.item() == rank


if __name__ == "__main__":
    dist.init_process_group("tpu_dist", timeout=PATIENCE, device_id=torch.device("tpu", 0))
    for each in chosen(CASES):
        each()
        print(f"passed {each.__name__}", flush=True)
    # A send that nobody has waited for still arrives, and a group can be made again over the old one's keys.
    number, rank = own_number(), dist.get_rank()
    (dist.recv if rank % 2 else dist.isend)(number, rank ^ 1)
    assert number.item() == rank // 2 * 2
    used_store = dist.distributed_c10d._get_default_store().underlying_store
    dist.destroy_process_group()
    dist.init_process_group("tpu_dist", timeout=PATIENCE)
    assert gathered(own_number(), None).tolist() == [0, 1, 2, 3]
    dist.destroy_process_group()
    # The others must not leave the slice while this one is still at work.
    if os.environ["RANK"] == "2":
        time.sleep(3)
        assert torch.ones(1, device="tpu").item() == 1
