"""`torch.tpu` has each public name of `torch.cuda`, or says why it cannot."""

import importlib
import inspect
import pickle
import warnings

import pytest
import torch

from systolic.tpu import _absent
from tests.support import assert_same, run_python

# torch.cuda leaves these out of its __all__, though its manual has them.
PUBLIC = {*torch.cuda.__all__, "AcceleratorError", "OutOfMemoryError", "gds", "green_contexts"}


def test_each_name_is_here_or_has_a_reason():
    assert {name for name in PUBLIC if not hasattr(torch.tpu, name)} == PUBLIC & set(_absent.REASONS)
    assert not [name for name in _absent.REASONS if hasattr(torch.tpu, name)]
    with pytest.raises(AttributeError, match=r"torch\.tpu has no nccl: .* Use torch\.distributed"):
        _ = torch.tpu.nccl
    with pytest.raises(AttributeError, match=r"no memory\._record_memory_history: .*memory_summary"):
        torch.tpu.memory._record_memory_history()


@pytest.mark.parametrize("module", ["amp", "graphs", "memory", "nvtx", "profiler", "random", "streams"])
def test_so_are_those_of_the_submodules(module):
    ours, theirs = (importlib.import_module(f"torch.{device}.{module}") for device in ("tpu", "cuda"))
    assert ours is getattr(torch.tpu, module)
    names = getattr(theirs, "__all__", ["Event", "Stream"])
    for name in names:
        assert hasattr(ours, name) != (name in _absent.REASONS or f"{module}.{name}" in _absent.REASONS), name


def test_functions_take_the_same_keywords():
    for name in sorted(PUBLIC - set(_absent.REASONS)):
        theirs = getattr(torch.cuda, name)
        if inspect.isfunction(theirs) or name in ("graph", "device", "device_of", "StreamContext"):
            wanted, taken = (list(inspect.signature(each).parameters) for each in (theirs, getattr(torch.tpu, name)))
            # Ours also take those that only a later version of PyTorch has.
            assert [each for each in taken if each in wanted] == wanted, name


def test_the_summary_and_the_other_figures_follow_the_tensors():
    run_python(
        """
        import torch

        def row(title):
            [line] = [line for line in torch.tpu.memory_summary().splitlines() if line.startswith(title)]
            return line.removeprefix(title).split()

        assert row("Allocated memory")[:2] == ["0", "B"]
        kept, dropped = (torch.ones(size << 18).to("tpu") for size in (1, 2))
        pinned = torch.ones(1024).pin_memory()
        del dropped
        assert row("Allocated memory")[:4] == ["1.0", "MiB", "3.0", "MiB"]
        assert row("Pinned host memory")[:2] == ["4.0", "KiB"]
        assert "Pinned" not in torch.tpu.memory_summary(device="tpu", abbreviated=True)
        assert torch.tpu.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] == 3 << 20
        torch.tpu.reset_max_memory_allocated(device=0)
        assert torch.tpu.max_memory_allocated(device=kept.device) == torch.tpu.device_memory_used() == 1 << 20

        del pinned
        figures = lambda: torch.tpu.host_memory_stats_as_nested_dict()["allocated_bytes"]
        assert figures() == {"current": 0, "peak": 4096, "allocated": 4096, "freed": 4096}
        torch.tpu.reset_peak_host_memory_stats()
        torch.tpu.reset_accumulated_host_memory_stats()
        assert set(figures().values()) == {0}

        torch.tpu.set_per_process_memory_fraction(0.25)
        assert torch.tpu.get_per_process_memory_fraction() == 0.25
        try:
            torch.empty(4 << 18, device="tpu")
            raise AssertionError("the fraction was ignored")
        except torch.tpu.OutOfMemoryError:
            assert "Out of memory: 1 times" in torch.tpu.memory_summary()
        torch.tpu.set_per_process_memory_fraction(1.0)
        assert torch.zeros(4 << 18, device="tpu").sum() == 0
        """,
        {"TORCH_TPU_MEMORY_LIMIT": "16MiB"},
    )


def test_bad_arguments():
    for error, call in (
        (ValueError, lambda: torch.tpu.set_per_process_memory_fraction(1.5)),
        (TypeError, lambda: torch.tpu.set_per_process_memory_fraction("half")),
        (ValueError, lambda: torch.tpu.memory_summary("cpu")),
        (ValueError, lambda: torch.tpu.can_device_access_peer(0, 1)),
        (RuntimeError, lambda: torch.tpu.set_sync_debug_mode("loud")),
        (RuntimeError, lambda: torch.tpu.set_sync_debug_mode(3)),
    ):
        with pytest.raises(error):
            call()


@pytest.fixture
def sync_debug_mode():
    yield torch.tpu.set_sync_debug_mode
    torch.tpu.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.tpu.current_stream().synchronize(),
    ],
)
def test_sync_debug_mode_tells_of_waits(wait, sync_debug_mode, mode):
    x = torch.arange(3.0).to("tpu")
    sync_debug_mode("error")
    assert torch.tpu.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match="called a synchronizing tpu operation"):
        wait(x)
    sync_debug_mode(1)
    with pytest.warns(UserWarning, match="called a synchronizing tpu operation"):
        wait(x)
    sync_debug_mode(0)
    assert x.tolist() == [0, 1, 2]


def test_sync_debug_mode_lets_a_step_pass(sync_debug_mode, mode):
    model = torch.nn.Linear(3, 2).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    sync_debug_mode("error")
    x = torch.ones(4, 3).to("tpu")
    x[x > 1] = 2.0
    model(x[torch.arange(2, device="tpu")]).sum().backward()
    optimizer.step()
    gradient = model.bias.grad.to("cpu", non_blocking=True)
    torch.tpu.synchronize()
    assert gradient.tolist() == [2, 2]


def test_amp():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.tpu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

        @staticmethod
        @torch.tpu.amp.custom_bwd
        def backward(ctx, grad):
            return grad * 2

    weight = torch.ones(2, 2, device="tpu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.tpu.amp.GradScaler(4.0)
    with torch.tpu.amp.autocast():
        product = weight @ weight
        doubled = Double.apply(product)
    assert (product.dtype, doubled.dtype) == (torch.bfloat16, torch.float32)
    scaler.scale(doubled.sum()).backward()
    assert_same(weight.grad, torch.full((2, 2), 32.0))
    scaler.step(optimizer)
    assert_same(weight.detach(), torch.full((2, 2), -7.0))


def test_nvtx_ranges_reach_the_profiler():
    nvtx = torch.tpu.nvtx
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert (nvtx.range_push("outer"), nvtx.range_push("inner")) == (0, 1)
        with nvtx.range("step {}", 3):
            nvtx.mark("now")
        assert [nvtx.range_pop() for _ in range(3)] == [1, 0, -1]
    assert {"outer", "inner", "step 3", "now"} <= {event.name for event in profile.events()}


def test_types_of_tensors_and_storages():
    x = torch.tpu.LongTensor([[1, 2]])
    assert (x.device.type, x.dtype, x.tolist()) == ("tpu", torch.int64, [[1, 2]])
    assert torch.tpu.HalfTensor(2, 3).shape == (2, 3)
    assert isinstance(x, torch.tpu.LongTensor)
    assert not isinstance(x, torch.tpu.IntTensor)
    assert not isinstance(x.cpu(), torch.tpu.LongTensor)
    assert torch.ones(2).type(torch.tpu.BoolTensor).type() == "torch.tpu.BoolTensor"
    assert pickle.loads(pickle.dumps(torch.tpu.LongTensor)) is torch.tpu.LongTensor
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        storage = torch.tpu.FloatStorage([1, 2])
        assert (storage.device.type, storage.tolist()) == ("tpu", [1, 2])
        assert x.storage_type() is torch.tpu.LongStorage
        assert isinstance(x.storage(), torch.tpu.LongStorage)
