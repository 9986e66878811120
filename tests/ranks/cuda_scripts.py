"""What scripts for several GPUs do: they name the device by the local rank, and synchronize batch normalization."""

import copy
import io
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.ranks import chosen, job, registry
from tests.support import assert_same

CASES, case = registry()
RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("tpu", RANK)


@case
def a_tensor_is_already_on_its_ranks_device():
    for inference in (False, True):
        with torch.inference_mode(inference):
            x = torch.ones(2, device=DEVICE)
            for same in (x.to(DEVICE), x.to(RANK), x.to(DEVICE, x.dtype), torch.as_tensor(x, device=DEVICE)):
                assert same is x
            assert x.to(DEVICE, copy=True).data_ptr() != x.data_ptr()
            dist.all_reduce(x.to(DEVICE))
            assert x.tolist() == [dist.get_world_size()] * 2
    weight = torch.ones(2, device=DEVICE, requires_grad=True)
    weight.to(DEVICE, torch.float64).to("cpu").sum().backward()
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(ValueError, match="not this process's device"):
        weight.to("tpu:9")


@case
def a_checkpoint_is_loaded_onto_it():
    torch.save(torch.arange(3.0, device=DEVICE), file := io.BytesIO())
    for location in (DEVICE, str(DEVICE), {"tpu:0": f"tpu:{RANK}"}):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert (loaded.device.type, loaded.tolist()) == ("tpu", [0, 1, 2])
    with pytest.raises(RuntimeError, match="device 9"):
        torch.load(io.BytesIO(file.getvalue()), map_location="tpu:9")


@case
def a_compiled_function_names_it():
    @torch.compile(fullgraph=True)
    def shift(x):
        return x.to(DEVICE) * torch.arange(3, device=DEVICE) + torch.tensor([1.0], device=DEVICE)

    x = torch.ones(3, device=DEVICE, requires_grad=True)
    (y := shift(x)).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 2, 3], [0, 1, 2])


@case
def the_first_fsdp_takes_it():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    sharded = FullyShardedDataParallel(copy.deepcopy(model), device_id=RANK)
    for each, given in ((model, x), (sharded, x.to(DEVICE))):
        each(given).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_same(sharded(x.to(DEVICE)), model(x))


def train_with_sync_batch_norm(sizes_at_each_step, prepare=lambda model: model):
    """Against plain batch normalization of all ranks' samples on the CPU."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(2), nn.BatchNorm1d(3, affine=False)
    )
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).to(DEVICE)
    wrapped = prepare(nn.parallel.DistributedDataParallel(synced, device_ids=[RANK]))
    for sizes in sizes_at_each_step:
        x, weights = torch.randn(sum(sizes), 2, 4, 4) + 3, torch.randn(sum(sizes), 3, 9)
        own_x, own_weights = (each.split(sizes)[dist.get_rank()].to(DEVICE) for each in (x, weights))
        ((expected := model(x)) * weights).sum().div(len(sizes)).backward()
        ((actual := wrapped(own_x)) * own_weights).sum().backward()
        assert_same(actual, expected.split(sizes)[dist.get_rank()], rtol=1e-4, atol=1e-4)
    assert_same(
        [each.grad for each in synced.parameters()], [each.grad for each in model.parameters()], rtol=1e-4, atol=1e-4
    )
    assert_same(list(synced.buffers()), list(model.buffers()))


@case
def sync_batch_norm_with_uneven_and_empty_batches():
    for mode in (torch.tpu.EagerMode.DEFER_NEVER, torch.tpu.EagerMode.DEFER_AND_FUSE):
        with torch.tpu.set_eager_mode(mode):
            train_with_sync_batch_norm([(2, 5), (3, 1), (0, 4)])


@case
def sync_batch_norm_in_a_compiled_model():
    with warnings.catch_warnings(record=True) as caught:
        train_with_sync_batch_norm([(2, 2)], torch.compile)
    assert not [each for each in caught if "_getframe" in str(each.message)]


if __name__ == "__main__":
    torch.tpu.set_device(RANK)
    with job():
        for each in chosen(CASES):
            each()
    assert torch.tpu.stats()["fallbacks"] == 0
