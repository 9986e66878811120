"""Each case begins, in a process of its own, as a program that has not used the device."""

import io
import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import DefaultDeviceType

from tests.bystanders import in_child
from tests.ranks import chosen, registry

CASES, case = registry()
TPU = torch.device("tpu")


def gradient_on(device):
    x = torch.arange(3.0).to(device).requires_grad_()
    (x * x).sum().backward()
    assert x.grad.tolist() == [0, 2, 4]


@case
def asking_is_no_use():
    assert torch.tpu.is_available()
    assert (torch.tpu.device_count(), torch.tpu.runtime()) == (1, "host")
    # A build of PyTorch for CUDA names that, even without a GPU.
    assert torch.accelerator.current_accelerator() == (torch.device("cuda") if torch.version.cuda else None)
    with pytest.raises(RuntimeError, match=r"Systolic.*TORCH_TPU_PLATFORM=off"):
        torch.utils.rename_privateuse1_backend("npu")


@case
def backward_after_one_on_the_cpu():
    gradient_on("cpu")
    assert in_child(lambda: gradient_on("tpu"))
    gradient_on("tpu")
    gradient_on("cpu")
    assert torch.accelerator.current_accelerator() == TPU


@case
def first_use_within_a_backward_pass():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: torch.enable_grad()(gradient_on)("tpu"))
    x.sum().backward()


@case
def backward_of_fake_tensors():
    gradient_on("cpu")
    with FakeTensorMode():
        x = torch.ones(3, device="tpu", requires_grad=True)
        (x * x).sum().backward()
    assert x.grad.device.type == "tpu"


@case
def earlier_answers_are_forgotten():
    torch.manual_seed(7)
    # What a build for CUDA answers without a GPU depends on its version.
    assert torch.get_device_module() in ((torch.cpu, torch.cuda) if torch.version.cuda else (torch.cpu,))
    assert DefaultDeviceType.get_device_type() == "cpu"
    torch.ones(1, device="tpu")
    assert DefaultDeviceType.get_device_type() == "tpu"
    assert torch.get_device_module() is torch.tpu
    assert torch.tpu.initial_seed() == 7
    assert torch.profiler.ProfilerActivity.PrivateUse1 in torch.profiler.supported_activities()
    assert torch.ones(1).pin_memory().is_pinned()


@case
def each_way_to_name_the_device():
    saved = io.BytesIO()
    torch.save(torch.ones(1), saved)
    group = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    for use in (
        lambda: torch.empty(0, device="tpu"),
        lambda: torch.load(io.BytesIO(saved.getvalue()), map_location="tpu"),
        lambda: torch.Stream("tpu").__enter__(),
        lambda: torch.tpu.set_device(0),
        lambda: torch.tpu.set_stream(torch.tpu.default_stream()),
        lambda: setattr(torch.tpu, "eager_mode", torch.tpu.EagerMode.DEFER_AND_FUSE),
        lambda: dist.init_process_group("tpu_dist", **group),
        lambda: dist.init_process_group(device_id=torch.device("tpu", 0), **group),
        torch.tpu.init,
        torch.tpu.current_stream,
        torch.tpu.mem_get_info,
    ):

        def check(use=use):
            use()
            assert torch.accelerator.current_accelerator() == TPU, use

        assert in_child(check)


@case
def first_use_within_a_compiled_function():
    compiled = torch.compile(lambda x: (x.to("tpu" if torch.tpu.is_available() else "cpu") ** 2).sum(), fullgraph=True)
    x = torch.arange(3.0, requires_grad=True)
    (loss := compiled(x)).backward()
    assert (loss.device.type, x.grad.tolist()) == ("tpu", [0, 2, 4])


if __name__ == "__main__":
    sys.exit(", ".join(each.__name__ for each in chosen(CASES) if not in_child(each)) or None)
