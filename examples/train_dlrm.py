"""Trains TorchRec's DLRM on device "tpu", with its tables sharded over the ranks, on clicks that it makes up.

torchrun --nproc-per-node 2 examples/train_dlrm.py
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS = {"user": 20_000, "item": 5_000, "tag": 10_000}
WIDTH, DENSE_FEATURES, BATCH_SIZE = 16, 4, 64


def random_batch() -> Batch:
    """A sample has one user, one item and up to three tags. The few popular items are clicked if they are even."""
    items, tag_counts = torch.randint(32, (BATCH_SIZE,)), torch.randint(4, (BATCH_SIZE,))
    users, tags = torch.randint(ROWS["user"], (BATCH_SIZE,)), torch.randint(ROWS["tag"], (int(tag_counts.sum()),))
    lengths = torch.cat([torch.ones(2 * BATCH_SIZE, dtype=torch.long), tag_counts])
    sparse = KeyedJaggedTensor.from_lengths_sync(list(ROWS), torch.cat([users, items, tags]), lengths)
    return Batch(torch.rand(BATCH_SIZE, DENSE_FEATURES), sparse, 1 - items % 2)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--steps", type=int, default=40)
arguments = parser.parse_args()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
device = torch.device("tpu")
dist.init_process_group("tpu_dist")
torch.manual_seed(dist.get_rank())

configs = [EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name, rows in ROWS.items()]
tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
_apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
model = DistributedModelParallel(DLRMTrain(DLRM(tables, DENSE_FEATURES, [32, WIDTH], [32, 1])), device=device)
dense = dict(in_backward_optimizer_filter(model.named_parameters()))
optimizer = CombinedOptimizer(
    [model.fused_optimizer, KeyedOptimizerWrapper(dense, lambda p: torch.optim.Adam(p, 0.01))]
)
if dist.get_rank() == 0:
    print(model.plan)

pipeline, batches = TrainPipelineSparseDist(model, optimizer, device), iter(random_batch, None)
for step in range(1, arguments.steps + 1):
    programs = torch.tpu.stats()["programs"]
    loss = pipeline.progress(batches)[0].item()
    if dist.get_rank() == 0:
        print(f"step {step:3}  loss {loss:.3f}  {torch.tpu.stats()['programs'] - programs} new programs")
dist.destroy_process_group()
