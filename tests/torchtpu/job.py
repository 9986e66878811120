"""A launcher and its two workers, in the manner of TorchTPU's examples of FSDP and of tensor parallelism."""

import copy
import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.tensor import DeviceMesh, parallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_tpu._internal.distributed.launchers import singlehost_wrapper

RANKS = 2


class ShardedLinear(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.detach().tpu()), nn.Parameter(bias.detach().tpu())
        self.group = dist.group.WORLD

    def gathering(self, x):
        weight = functional.all_gather_tensor(self.weight, gather_dim=0, group=self.group)
        return nn.functional.linear(x, weight, self.bias).tanh()

    def forward(self, x):
        return checkpoint(self.gathering, x, use_reentrant=False)


def whole_step(model, x):
    with torch.fx.traceback.annotate({"spmd_safe": True}):
        y = model(x)
        y.square().sum().backward()
        model.bias.grad = functional.all_reduce(model.bias.grad, "sum", group=model.group)
        return y.detach()


def step_in_parts(model, x):
    """The loss is computed on a leaf of its own, and its graph breaks at backward()."""
    y = torch.compile(model, dynamic=False, backend="tpu")(x)
    leaf = torch.zeros_like(y).requires_grad_()
    leaf.data.copy_(y.detach())
    torch.compile(lambda leaf: leaf.square().sum().backward(), dynamic=False, backend="tpu")(leaf)
    y.backward(gradient=leaf.grad)
    torch.compile(lambda params: [dist.all_reduce(each.grad) for each in params], backend="tpu")([model.bias])
    return y.detach()


def worker(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    dist.init_process_group(backend="tpu")
    torch.accelerator.set_device_index(0)
    torch.manual_seed(0)
    layer, x = nn.Linear(4, 6), torch.randn(RANKS, 3, 4)
    layer(x).tanh().square().sum().backward()

    model = ShardedLinear(layer.weight.chunk(RANKS)[rank], layer.bias)
    for step in [torch.compile(whole_step, backend="tpu", fullgraph=True), step_in_parts] * 2:
        model.zero_grad()
        assert_close(step(model, x[rank].tpu()).cpu(), layer(x[rank]).tanh())
        assert_close(model.weight.grad.cpu(), layer.weight.grad.chunk(RANKS)[rank])
        assert_close(model.bias.grad.cpu(), layer.bias.grad)

    mesh = DeviceMesh("tpu", torch.tpu.topology_aware_mesh((RANKS,)), mesh_dim_names=("tp",))
    whole = nn.Sequential(layer, nn.ReLU(), nn.Linear(6, 4))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(copy.deepcopy(whole).to(device="tpu"), mesh, plan)
    assert_close(split(x.tpu()).cpu(), whole(x))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    print(torch.tpu.get_device_properties().name)
    singlehost_wrapper.prepare_tpu_environment(RANKS)
    assert not torch.tpu.is_initialized()
    torch.multiprocessing.spawn(worker, nprocs=RANKS)
