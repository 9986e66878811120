"""One process, in the manner of TorchTPU's docs and examples. It uses nothing that Systolic alone has."""

import copy
import tempfile
from pathlib import Path

import pytest
import torch
import torch_tpu
from torch import nn
from torch.testing import assert_close
from torch.tpu.profiler import TpuProfilerConfig
from torch_tpu._internal import execution_mode, sync
from torch_tpu._internal.compile import AsyncCompilationSubmitted, TpuBackend, resolve_compilations
from torch_tpu._internal.utils import hardware, log_utils

log_utils.log_to_stderr()
device = torch.accelerator.current_accelerator()
assert device == torch_tpu.api.tpu_device()
properties = torch.tpu.get_device_properties()
print(properties.name, properties.version, properties.topology(), hardware.get_tpu_device_count())
assert hardware.get_tpu_topology(1) == "1,1,1"
assert not torch.tpu.is_initialized()

torch.tpu.manual_seed_all(42)
torch.tpu.allow_excess_precision = False
torch.set_float32_matmul_precision("highest")
reference = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
model, x, y = copy.deepcopy(reference).tpu(), torch.randn(3, 4), torch.randn(3, 2)

# The modes, and what they have launched.
execution_mode.eager_mode = execution_mode.EagerMode.DEFER_AND_FUSE
assert torch.tpu.eager_mode is torch.tpu.EagerMode.DEFER_AND_FUSE
for _ in range(2):
    before = torch.tpu._get_cache_stats(), torch.tpu._get_cache_misses()
    total = (x.to(device) + 1).sum()
    assert not sync.is_materialized(total)
    sync.synchronize(total, wait=False)
    assert sync.is_materialized(total)
    sync.synchronize([total], wait=True)
assert (torch.tpu._get_cache_hits(), torch.tpu._get_cache_misses()) == (before[0].num_cache_hits + 1, before[1])
torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_NEVER
assert execution_mode.eager_mode is torch.tpu.EagerMode.DEFER_NEVER

# An op that has a kernel for the CPU alone.
library = torch.library.Library("script", "DEF")
library.define("double(Tensor x) -> Tensor")
library.impl("double", lambda x: 2 * x, "CPU")
execution_mode.enable_cpu_fallback = True
assert_close(torch.ops.script.double(x.tpu()).cpu(), 2 * x)
execution_mode.enable_cpu_fallback = False
with pytest.raises(NotImplementedError):
    torch.ops.script.double(x.tpu())

# Streams, events and scoped settings.
start, end = (torch.tpu.Event(enable_timing=True) for _ in range(2))
with (
    torch.tpu.stream(torch.tpu.Stream(pinned="dense")),
    torch.tpu.precision(torch.tpu.Precision.HIGHEST),
    torch.tpu.compiler.custom_compiler_options({"xla_optimization_level": "O0"}),
    torch.tpu.profiler.named_scope("forward"),
):
    start.record()
    result = model(x.tpu())
    end.record()
torch.accelerator.synchronize()
assert start.elapsed_time(end) >= 0
assert_close(result.cpu(), reference(x))


# Forward and backward in one graph.
def forward_and_backward(module, inputs, targets):
    loss = nn.functional.mse_loss(module(inputs), targets)
    loss.backward()
    return loss.detach()


step = torch.compile(forward_and_backward, backend="tpu", fullgraph=True)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
for accumulates in (False, False, True):
    for optimizer in optimizers * (not accumulates):
        optimizer.zero_grad()
    assert_close(step(model, x.tpu(), y.tpu()).cpu(), forward_and_backward(reference, x, y))
    for optimizer in optimizers:
        optimizer.step()
assert_close(model.state_dict(), reference.state_dict(), check_device=False)

# A cache that grows, under bounded dynamism.
options = {"num_dynamic_buckets": 2, "bucket_size": 8}
grow = torch.compile(lambda *parts: torch.cat(parts, 1), backend="tpu", dynamic=None, options=options)
cache = torch.ones(2, 4, dtype=torch.bfloat16, device=device)
torch._dynamo.mark_dynamic(cache, 1, min=2, max=64)
for token in range(7):
    cache = grow(cache, torch.full((2, 1), token, dtype=torch.bfloat16, device=device))
assert cache[1].tolist() == [1] * 4 + list(range(7))

# Compiling in the background.
later = torch.compile(lambda x: x.tanh(), backend=TpuBackend(), options={"async_compile": True})
with pytest.raises(AsyncCompilationSubmitted) as submitted:
    later(x.tpu())
assert resolve_compilations([submitted.value]) == 1
assert_close(later(x.tpu()).cpu(), x.tanh())

# A profile, with options for libtpu.
with tempfile.TemporaryDirectory() as folder:
    counters = {"tpu_enable_periodic_counter_sampling": True, "tpu_tc_perf_counter_sampling_options": "interval_us:1"}
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.TPU],
        experimental_config=TpuProfilerConfig(run_dir=Path(folder), worker_rank="0", experimental_options=counters),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(folder),
    ):
        model(x.tpu()).cpu()
    assert "tpu launch" in next(Path(folder).glob("*.json")).read_text()

# The whole step as one trace.
trainer = torch.tpu.optimizers.SingleTraceTrainer(model, torch.tpu.optimizers.Sgd(lr=0.1))
train = trainer.make_compiled_train_step(x.tpu(), y.tpu(), lambda graph: torch.compile(graph, backend="tpu"))
assert_close(train(x.tpu(), y.tpu()).cpu(), nn.functional.mse_loss(reference(x), y).detach())
