"""Each scheme of training against one CPU process. The cases are named scheme_mode, as in fsdp_compiled."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import parametrize

from tests.ranks import chosen, job, shared_folder
from tests.ranks.model import BATCH, STEPS, VOCABULARY, Block, batch, loss_of, optimizer_for, reference, transformer
from tests.support import assert_same

MODES = torch.tpu.EagerMode
EVEN_VOCABULARY = 40


@functools.cache
def mesh_of(*shape):
    names = ("data", "tensor")[: len(shape)]
    return DeviceMesh("tpu", torch.tpu.distributed.topology_aware_mesh(shape), mesh_dim_names=names)


def line():
    return mesh_of(dist.get_world_size())


@dataclasses.dataclass
class Scheme:
    model: nn.Module
    splits_batch: DeviceMesh | None
    backward: Callable | None = None
    """Given tokens and targets, computes the gradients and returns the loss."""


def ddp(model):
    # Several buckets, so that Dynamo splits the graph too.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    return Scheme(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03), line())


def fsdp(model, mesh=None):
    mesh = mesh or line()
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return Scheme(model, mesh)


class Gathered(nn.Module):
    def forward(self, shard):
        return shard.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial("avg")])


def traced_sharding(model):
    """As SimpleFSDP has it: each weight is a DTensor that is gathered where it is used."""
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(distribute_tensor(weight.detach(), line(), [Shard(0)])))
            parametrize.register_parametrization(module, name, Gathered(), unsafe=True)
    return Scheme(model, line())


def tensor_parallel(model, mesh=None):
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model[1:3]:
        parallelize_module(block, mesh or line(), plan | {"project": RowwiseParallel(), "down": RowwiseParallel()})
    return Scheme(model, None)


def two_dimensions(model):
    mesh = mesh_of(dist.get_world_size() // 2, 2)
    return fsdp(tensor_parallel(model, mesh["tensor"]).model, mesh["data"])


def pipeline(model, stages=None, data=None):
    stages = stages or line()
    rank, count = stages.get_local_rank(), stages.size()
    own = model[rank * len(model) // count : (rank + 1) * len(model) // count]
    for module in (*own, own) if data else ():
        fully_shard(module, mesh=data)
    stage = pipelining.PipelineStage(own, rank, count, torch.device("tpu"), group=stages.get_group())
    schedule = pipelining.Schedule1F1B(stage, 4, loss_of)

    def backward(tokens, targets):
        losses = []
        schedule.step(*[tokens] * stage.is_first, **({"target": targets, "losses": losses} if stage.is_last else {}))
        loss = torch.stack(losses).mean().detach() if stage.is_last else torch.empty((), device="tpu")
        dist.broadcast(loss, group=stages.get_group(), group_src=count - 1)
        return loss

    return Scheme(own, data, backward)


def two_stages(model):
    """Each half of the ranks holds the shards of one stage, and runs its collectives without the other half."""
    mesh = DeviceMesh("tpu", torch.arange(dist.get_world_size()).view(2, -1), mesh_dim_names=("stage", "data"))
    return pipeline(model, mesh["stage"], mesh["data"])


def stepper(scheme, optimizer):
    def step(tokens, targets):
        if scheme.backward:
            loss = scheme.backward(tokens, targets)
        else:
            (loss := loss_of(scheme.model(tokens), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if scheme.splits_batch:
            dist.all_reduce(loss, dist.ReduceOp.AVG, scheme.splits_batch.get_group())
        return loss

    return step


def own_batch(scheme, step):
    mesh = scheme.splits_batch
    return [(each.chunk(mesh.size())[mesh.get_local_rank()] if mesh else each).to("tpu") for each in batch(step)]


def train(parallelize, mode):
    # Fusing needs the same shapes on every rank.
    vocabulary = EVEN_VOCABULARY if mode in ("spmd", "compiled_spmd") else VOCABULARY
    with torch.tpu.set_eager_mode(MODES.DEFER_NEVER if mode == "strict" else MODES.DEFER_AND_FUSE):
        scheme = parallelize(transformer("tpu", vocabulary))
        if mode.startswith("compiled"):
            torch.compiler.reset()
            if parallelize in (fsdp, two_dimensions, pipeline, two_stages):
                for block in (each for each in scheme.model if isinstance(each, Block)):
                    block.compile()
            else:
                scheme.model = torch.compile(scheme.model, fullgraph=parallelize is not ddp)
        step = stepper(scheme, optimizer_for(scheme.model))
        step = torch.tpu.distributed.spmd_safe(step) if mode.endswith("spmd") else step
        losses, kept = [], []
        for number in range(STEPS):
            losses.append(step(*own_batch(scheme, number)))
            if dist.get_rank() == number % 2:
                shards = [each.to_local() if isinstance(each, DTensor) else each for each in scheme.model.parameters()]
                kept.append((str(losses[-1]), shards[0].sum().item(), [shard.detach().clone() for shard in shards]))
    assert_same(torch.stack(losses), torch.tensor(reference(vocabulary)[0]), rtol=0, atol=1e-4)


def zero_bubble_steps_share_their_programs():
    """Its split backward pass must record the same ops in each step, and on each rank of a stage."""
    mesh = DeviceMesh("tpu", torch.arange(dist.get_world_size()).view(2, -1), mesh_dim_names=("stage", "data"))
    torch.manual_seed(0)
    expected = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(4)))
    x, target, rank = torch.randn(4, 8), torch.randn(4, 8), mesh["stage"].get_local_rank()
    own = {index: copy.deepcopy(expected[index]).to("tpu") for index in (rank, 3 - rank)}
    stages = [
        pipelining.PipelineStage(
            fully_shard(part, mesh=mesh["data"]), index, 4, torch.device("tpu"), group=mesh["stage"].get_group()
        )
        for index, part in own.items()
    ]
    schedule = pipelining.ScheduleZBVZeroBubble(stages, 4, nn.functional.mse_loss)
    step, programs = torch.tpu.distributed.spmd_safe(schedule.step), []
    with torch.tpu.set_eager_mode(MODES.DEFER_AND_FUSE):
        for _ in range(4):
            nn.ModuleList(own.values()).zero_grad()
            step() if rank else step(x.to("tpu"), target=target.to("tpu"))
            torch.tpu.synchronize()
            programs.append(torch.tpu.stats()["programs"])
    assert programs[-1] == programs[-2]
    nn.functional.mse_loss(expected(x), target).backward()
    for index, part in own.items():
        gradients = [each.grad.full_tensor() for each in part.parameters()]
        assert_same(gradients, [each.grad for each in expected[index].parameters()], rtol=0, atol=1e-5)


def uneven_dtensors():
    torch.manual_seed(0)
    x, y = torch.randn(3, 7, requires_grad=True), torch.randn(7, 5, requires_grad=True)

    def loss(x, y):
        return (x @ y).softmax(0).square().sum() + y.exp().mean()

    expected = torch.autograd.grad(loss(x, y), (x, y))
    for dims in ((0, 1), (1, 0)):
        shards = [
            distribute_tensor(each.to("tpu").detach().requires_grad_(), line(), [Shard(dim)])
            for each, dim in zip((x, y), dims, strict=True)
        ]
        for function in (loss, torch.compile(loss, dynamic=False)):
            gradients = torch.autograd.grad(function(*shards).full_tensor(), shards)
            assert_same([each.full_tensor() for each in gradients], list(expected))
        assert_same(shards[0].redistribute(placements=[Shard(dims[1])]).full_tensor(), x)


def fsdp_options():
    """Replicas of shards, mixed precision, accumulation, clipping, a foreach optimizer, and weights drawn in shards."""
    mesh = mesh_of(2, dist.get_world_size() // 2)
    model, expected = transformer("tpu"), transformer("cpu")
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float64, torch.float32))
    results = []
    for each, device in ((model, "tpu"), (expected, "cpu")):
        for number in range(2):
            model.set_requires_gradient_sync(bool(number))
            tokens, targets = (part.to(device) for part in batch(number))
            loss_of(each(tokens), targets).backward()
        norm = nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        torch.optim.SGD(each.parameters(), lr=1, foreach=True).step()
        results.append([x.full_tensor() if isinstance(x, DTensor) else x for x in (norm, *each.parameters())])
    assert_same(*results, rtol=0, atol=1e-4)
    drawn = torch.distributed.tensor.randn(16, 4, device_mesh=line(), placements=[Shard(0)]).full_tensor()
    assert len(set(drawn.flatten().tolist())) == drawn.numel()


# The stages of a pipeline would otherwise save their lists of parameters under one key.
BY_PARAMETER = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)


def state_of(scheme, optimizer):
    parts = state_dict.get_state_dict(scheme.model, optimizer, options=BY_PARAMETER)
    return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))


def save(scheme, optimizer, folder):
    dcp.save(state_of(scheme, optimizer), checkpoint_id=folder)


def load(scheme, optimizer, folder):
    dcp.load(state := state_of(scheme, optimizer), checkpoint_id=folder)
    state_dict.set_state_dict(scheme.model, optimizer, **state, options=BY_PARAMETER)


def resharded_checkpoints():
    """Each step runs under another scheme, from the checkpoint of the one before."""
    losses = []
    with shared_folder() as folder:
        for number, parallelize in enumerate((fsdp, tensor_parallel, two_dimensions, ddp)):
            scheme = parallelize(transformer("tpu"))
            optimizer = optimizer_for(scheme.model)
            if number:
                load(scheme, optimizer, folder / str(number - 1))
            losses.append(stepper(scheme, optimizer)(*own_batch(scheme, number)).item())
            save(scheme, optimizer, folder / str(number))
    assert_same(losses, reference()[0], rtol=0, atol=1e-4)


def attribution_on_shards():
    from captum.attr import LayerIntegratedGradients

    def attribute(model, tokens):
        method = LayerIntegratedGradients(lambda tokens: model(tokens)[:, -1], model[0])
        return method.attribute(tokens, target=3, n_steps=4)

    tokens = batch(0)[0][: BATCH // 4]
    expected = attribute(transformer("cpu"), tokens)
    for parallelize in (fsdp, tensor_parallel):
        assert_same(attribute(parallelize(transformer("tpu")).model, tokens.to("tpu")), expected, rtol=1e-4, atol=1e-5)


def named(scheme, mode):
    case = functools.partial(train, scheme, mode)
    case.__name__ = f"{scheme.__name__}_{mode}"
    return case


SCHEMES = (ddp, fsdp, traced_sharding, tensor_parallel, two_dimensions)
CASES = [
    *(named(scheme, mode) for scheme in (*SCHEMES, pipeline, two_stages) for mode in ("strict", "fuse", "compiled")),
    *(named(scheme, mode) for scheme in SCHEMES for mode in ("spmd", "compiled_spmd")),
    zero_bubble_steps_share_their_programs,
    uneven_dtensors,
    fsdp_options,
    resharded_checkpoints,
    attribution_on_shards,
]

if __name__ == "__main__":
    with job():
        for case in chosen(CASES):
            case()
            print(f"rank {dist.get_rank()} passed {case.__name__}", flush=True)
    assert torch.tpu.stats()["fallbacks"] == 0
