"""Bad input raises a clear exception, and leaves the data and the device as they were."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import counted, run_python

_library = torch.library.Library("systolic_test", "DEF")
_library.define("triple(Tensor x) -> Tensor")
_library.impl("triple", lambda x: x * 3, "CPU")


def test_a_missing_op_is_named_and_runs_on_the_cpu_only_by_request(mode):
    x = torch.arange(3.0).to("tpu") + 1
    with pytest.raises(NotImplementedError, match=r"systolic_test::triple.*ALLOW_FALLBACK"):
        torch.ops.systolic_test.triple(x)
    with counted() as growth, torch.tpu.fallback_mode(torch.tpu.FallbackMode.ALLOW_FALLBACK):
        y = torch.ops.systolic_test.triple(x)
    assert (y.device, y.tolist(), growth["fallbacks"]) == (x.device, [3, 6, 9], 1)
    with pytest.raises(NotImplementedError):
        torch.ops.systolic_test.triple(x)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + x[:, :2],
        lambda x: x @ x,
        lambda x: x @ x.T.double(),
        lambda x: x.sum(2),
        lambda x: x.long().softmax(0),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x),
        lambda x: x[:1].expand(4, 3).mul_(2),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: x.char().fill_(300),
        lambda x: x.copy_(x.new_ones(5)),
        lambda x: x.item(),
        lambda x: torch.cat([x, x.T]),
        lambda x: F.embedding(x, x),
        lambda x: F.layer_norm(x, (4,)),
        lambda x: x.new_empty(-1),
    ],
)
def test_a_bad_call_raises_at_once_as_the_cpu_does(mode, misuse):
    x = torch.randn(2, 3)
    on_device = x.to("tpu") * 1
    with pytest.raises(Exception) as on_cpu:  # noqa: PT011
        misuse(x.clone())
    with pytest.raises(on_cpu.type) as raised:
        misuse(on_device)
    assert raised.type is on_cpu.type
    assert torch.equal(on_device.cpu(), x)


def test_mixing_devices_names_the_fix():
    with pytest.raises(RuntimeError, match=r"same device.*\.to\(\"tpu\"\)"):
        torch.ones(2, device="tpu") + torch.ones(2)
    with pytest.raises(ValueError, match="one process for each device"):
        torch.ones(2, device="tpu:1")


def test_too_many_dimensions_are_refused():
    as_bytes = torch.zeros(4, dtype=torch.uint8).to("tpu")
    for misuse in (lambda: torch.ones([1] * 40).to("tpu"), lambda: as_bytes.view(torch.float32).view([1] * 40) + 1):
        with pytest.raises(RuntimeError, match="at most 32 dimensions"):
            misuse()


def test_a_bad_index_raises_once_at_the_next_read(mode):
    table = torch.arange(6.0).view(3, 2).to("tpu")
    rows = F.embedding(torch.tensor([1, 3]).to("tpu"), table)
    table.add_(rows.sum() * 0 + 1)
    with pytest.raises(IndexError, match="embedding: index out of range"):
        rows.cpu()
    assert rows[0].tolist() == [2, 3]
    assert table.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_an_error_from_printing_that_is_kept_leaves_transforms_working():
    with pytest.raises(IndexError) as kept:
        repr(torch.ones(3, device="tpu")[torch.tensor([7], device="tpu")])
    assert torch.func.grad(torch.square)(torch.tensor(3.0, device="tpu")).item() == 6
    assert kept.tb


def test_debug_mode_raises_a_bad_index_at_the_call():
    table, ids = torch.ones(3, 2).to("tpu"), torch.tensor([-1]).to("tpu")
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING), pytest.raises(IndexError):
        F.embedding(ids, table)


def test_a_bad_index_is_remembered_through_many_launches():
    table, good, bad = torch.ones(3, 2).to("tpu"), torch.tensor([0]).to("tpu"), torch.tensor([7]).to("tpu")
    for ids in [bad, *[good] * 1100]:
        F.embedding(ids, table)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    torch.tpu.synchronize()


def test_index_checks_can_be_turned_off():
    code = "import torch; print(torch.ones(3, 1, device='tpu').index_select(0, torch.tensor([5], device='tpu')).item())"
    assert run_python(code, {"TORCH_TPU_ENABLE_DEBUG_CHECKS": "0"}).stdout == "1.0\n"


def test_a_tensor_larger_than_the_device_is_refused_at_the_call(mode):
    column = torch.ones(1 << 21, 1).to("tpu")
    for allocate in (lambda: torch.empty(1 << 42, device="tpu"), lambda: column * column.T):
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
            allocate()
    assert column.sum().item() == 1 << 21


@pytest.mark.parametrize("fuses", ["0", "1"])
def test_the_device_works_after_it_has_been_full(fuses):
    run_python(
        """
        import pytest, torch

        first = torch.ones(1 << 20, device="tpu")
        held = []
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(20):
                held.append(first + 1)
                torch.tpu.synchronize()
        assert torch.accelerator.memory_stats()["num_ooms"] == 1
        assert [t[0].item() for t in held[:3]] == [2, 2, 2]
        held.clear()
        assert (first + 2).sum().item() == 3 << 20
        """,
        {"TORCH_TPU_MEMORY_LIMIT": "30M", "TORCH_TPU_DEFER_AND_FUSE": fuses},
    )


def test_a_failed_compile_poisons_only_what_depends_on_it():
    x = torch.ones(3).to("tpu")
    with pytest.raises(Exception, match="xla_no_such_option"):  # noqa: PT012
        with torch.tpu.compiler.custom_compiler_options({"xla_no_such_option": "true"}):
            y = x + 1
        (y * 2).cpu()
    assert (x + 1).tolist() == [2, 2, 2]
    torch.tpu.synchronize()


def test_a_forked_child_gets_a_clear_error():
    run_python(
        """
        import os, torch

        x = torch.ones(3, device="tpu") + 1
        if os.fork() == 0:
            try:
                x + 1
            except RuntimeError as error:
                del x
                os._exit(0 if "spawn" in str(error) and not torch.tpu.is_initialized() else 1)
            os._exit(2)
        assert os.wait()[1] == 0
        assert x.tolist() == [2, 2, 2]
        """
    )
