"""On a TPU, where a program that the ranks have agreed on once is launched without asking them again."""

import datetime
import os
import sys

import torch
import torch.distributed as dist

from tests.ranks.faults import fails, is_odd_one, odd_one, reduced

dist.init_process_group("tpu_dist", timeout=datetime.timedelta(minutes=5))
# The plugin lists the devices backwards, in two columns.
assert torch.tpu.distributed.topology_aware_mesh((2,)).tolist() == [1, 0]
group = dist.new_group()
with fails(rf"{odd_one()}: all_reduce\(sum\) of float32\[5\]"):
    reduced(group, 5 if is_odd_one() else 4)

reduced(None, 3)
store = dist.distributed_c10d._get_default_store()
dist.group.WORLD._get_backend(torch.device("tpu")).set_timeout(datetime.timedelta(seconds=2))
if is_odd_one():
    store.wait(["timed out"])
    sys.exit()
os.environ["STRICT_TPU_HANGS"] = "1"
with fails(r"all_reduce\(sum\) of float32\[3\]", f"{odd_one()} did not reach it"):
    reduced(None, 3)
store.set("timed out", "1")
with fails(f"{odd_one()} did not reach it"):
    torch.tpu.synchronize()
