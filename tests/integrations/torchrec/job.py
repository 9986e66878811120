"""Sharded models on each rank of a job, against the same models whole, on the CPU, with every rank's samples."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.models.dlrm import DLRM
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests import ranks
from tests.support import assert_same

CASES, case = ranks.registry()
DEVICE = torch.device("tpu")
WIDTH, BATCH, RATE = 32, 6, 0.1
# The rows and the features of each table.
TABLES = {"a": (37, ["a1", "a2"]), "b": (101, ["b"]), "c": (20, ["c"]), "d": (9, ["d"]), "e": (50, ["e"])}
FUSED = {
    "a": ("table_wise", "fused"),
    "b": ("row_wise", "fused"),
    "c": ("table_wise", "fused"),
    "d": ("data_parallel", "dense"),
    "e": ("column_wise", "fused"),
}
UNFUSED = {name: (kind, kernel.replace("fused", "unfused_tpu")) for name, (kind, kernel) in FUSED.items()}


def sharded(model, choices, device=DEVICE):
    constraints = {
        name: ParameterConstraints([kind], [kernel], min_partition=8) for name, (kind, kernel) in choices.items()
    }
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), device.type), constraints=constraints)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)


def bag_tables(is_weighted=False, **options):
    # Not a row-wise table: TorchRec then divides the other kinds of table by their lengths too.
    pooling = {"c": PoolingType.SUM if is_weighted else PoolingType.MEAN}
    configs = [
        EmbeddingBagConfig(rows, WIDTH, name, feature_names=keys, pooling=pooling.get(name, PoolingType.SUM), **options)
        for name, (rows, keys) in TABLES.items()
    ]
    return EmbeddingBagCollection(configs, is_weighted)


def random_features(is_weighted=False, batch=BATCH):
    rows = {key: count for count, keys in TABLES.values() for key in keys}
    lengths = torch.randint(4, (len(rows), batch))
    ids = torch.cat([torch.randint(count, (own.sum(),)) for count, own in zip(rows.values(), lengths, strict=True)])
    return KeyedJaggedTensor(list(rows), ids, torch.rand(len(ids)) if is_weighted else None, lengths.flatten())


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name, value in state.items():
        if not isinstance(value, ShardedTensor):
            assert_same({name: value}, {name: expected[name]})
            continue
        for shard in value.local_shards():
            assert shard.tensor.device.type == "tpu"
            spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            part = expected[name][tuple(slice(first, first + size) for first, size in spans)]
            assert_same({name: shard.tensor}, {name: part})


def compare_training(whole, choices, loss_of, table_optimizer=torch.optim.SGD, steps=2, is_weighted=False):
    """Returns the sharded model. Every rank makes every rank's batch."""
    fused = [name for name, (_, kernel) in choices.items() if kernel == "fused"]

    def parameters(model, is_fused):
        return [value for name, value in model.named_parameters() if (name.split(".")[-2] in fused) == is_fused]

    # Unless it is given, a fused optimizer takes FBGEMM's eps and not its class's.
    settings = {"lr": RATE} if table_optimizer is torch.optim.SGD else {"lr": RATE, "eps": 1e-4}
    model = copy.deepcopy(whole)
    _apply_optimizer_in_backward(table_optimizer, parameters(model, True), dict(settings))
    model = sharded(model, choices)
    model.load_state_dict(whole.state_dict())
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = CombinedOptimizer(
        [model.fused_optimizer, KeyedOptimizerWrapper(dense, lambda values: torch.optim.SGD(values, RATE))]
    )
    references = [torch.optim.SGD(parameters(whole, False), RATE)] if parameters(whole, False) else []
    references += [table_optimizer(parameters(whole, True), **settings)] if fused else []

    for step in range(steps):
        torch.manual_seed(step)
        batches = [(torch.rand(BATCH, 3), random_features(is_weighted)) for _ in range(dist.get_world_size())]
        expected = torch.stack([loss_of(whole, *batch) for batch in batches])
        expected.mean().backward()
        loss = loss_of(model, *(each.to(DEVICE) for each in batches[dist.get_rank()]))
        loss.backward()
        for each in (optimizer, *references):
            each.step()
            for group in each.param_groups:
                group["lr"] *= 0.8
            each.zero_grad()
        assert_same(loss, expected[dist.get_rank()])
        assert_same_state(model.state_dict(), whole.state_dict())
    return model, optimizer


def dlrm():
    return DLRM(bag_tables(), 3, [8, WIDTH], [8, 1])


def click_loss(model, dense, features):
    return F.binary_cross_entropy_with_logits(model(dense, features), dense[:, :1].round())


@case
def a_dlrm_matches_the_cpu():
    compare_training(dlrm(), FUSED, click_loss, steps=4)


@case
def unfused_tables_match_the_cpu():
    compare_training(dlrm(), UNFUSED, click_loss)


class Holder(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features):
        return self.tables(features)


def pooled(model, features):
    """Sharding changes the order of the features."""
    sums = model(features).to_dict()
    return torch.cat([sums[key] for key in sorted(sums)], dim=1)


def bag_loss(model, _, features):
    return pooled(model, features).cumsum(1).sin().mean()


@case
def weighted_bags_and_a_checkpoint():
    # Row-wise Adagrad on a column-wise table keeps a sum for each shard, which the whole table's does not.
    choices = {**FUSED, "e": ("row_wise", "fused")}
    model, optimizer = compare_training(Holder(bag_tables(True)), choices, bag_loss, RowWiseAdagrad, is_weighted=True)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with ranks.shared_folder() as folder:
        dcp.save(state, checkpoint_id=folder)
        other = Holder(bag_tables(True))
        _apply_optimizer_in_backward(RowWiseAdagrad, other.parameters(), {"lr": RATE})
        other = sharded(other, dict.fromkeys(TABLES, ("row_wise", "fused")))
        dcp.load({"model": other.state_dict()}, checkpoint_id=folder)
    features = random_features(True).to(DEVICE)
    with torch.no_grad():
        assert_same(pooled(other, features), pooled(model, features))


@case
def sequences_match_the_cpu():
    def loss_of(model, _, features):
        rows = model(features)
        return sum(rows[key].values().cumsum(0).cumsum(1).sin().sum() for key in features.keys()) / 100  # noqa: SIM118

    configs = [EmbeddingConfig(rows, WIDTH, name, feature_names=keys) for name, (rows, keys) in TABLES.items()]
    compare_training(Holder(EmbeddingCollection(configs)), FUSED, loss_of)


@case
def ranks_may_have_batches_of_different_sizes():
    whole = Holder(bag_tables())
    model = sharded(copy.deepcopy(whole), FUSED)
    model.load_state_dict(whole.state_dict())
    features = random_features(batch=3 + dist.get_rank())
    with torch.no_grad():
        assert_same(pooled(model, features.to(DEVICE)), pooled(whole, features))


@case
def what_is_unsupported_is_refused():
    by_rows = dict.fromkeys(TABLES, ("row_wise", "fused"))
    with pytest.raises(NotImplementedError, match=r"are float32, but .* asks for FP16"):
        sharded(Holder(bag_tables(data_type=DataType.FP16)), by_rows)
    features = random_features()
    strides = [[BATCH]] * len(features.keys())
    features = KeyedJaggedTensor(
        features.keys(),
        features.values(),
        lengths=features.lengths(),
        stride_per_key_per_rank=strides,
        inverse_indices=(features.keys(), torch.arange(BATCH).repeat(len(strides), 1)),
    )
    model = sharded(Holder(bag_tables()), dict.fromkeys(TABLES, ("table_wise", "fused")))
    with pytest.raises(NotImplementedError, match="a batch size for each feature"):
        model(features.to(DEVICE))


if __name__ == "__main__":
    with ranks.job():
        for chosen in ranks.chosen(CASES):
            torch.manual_seed(0)
            chosen()
            assert torch.tpu.stats()["fallbacks"] == 0
            print("passed", chosen.__name__, flush=True)
