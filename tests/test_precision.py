"""The precision of float32 products, and its emulation on the host."""

import pytest
import torch

from systolic import _C
from systolic._patches import precision
from systolic._runtime import selection, startup
from tests.support import run_python

Precision = torch.tpu.Precision


@pytest.fixture
def restored():
    yield
    torch.backends.fp32_precision = "none"
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch._C._set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    precision._ask(precision._Asked())


def settings():
    return Precision(_C.precision()), torch._C._get_float32_matmul_precision()


def test_the_device_starts_at_medium_and_the_cpu_at_highest():
    assert settings() == (Precision.DEFAULT, "highest")
    assert torch.get_float32_matmul_precision() == "medium"
    with torch.tpu.precision(Precision.HIGH):
        assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("first", [None, "medium", "high", "highest"])
@pytest.mark.parametrize("between", ["medium", "highest"])
def test_saving_and_restoring_changes_neither_the_device_nor_the_cpu(restored, first, between):
    if first:
        torch.set_float32_matmul_precision(first)
    before = settings()
    with torch.tpu.precision(Precision.HIGH):
        saved = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(between)
    torch.set_float32_matmul_precision(saved)
    assert settings() == before
    assert type(saved) is str


@pytest.mark.parametrize(
    ("flag", "value", "name"),
    [
        ("fp32_precision", "ieee", "highest"),
        ("fp32_precision", "tf32", "high"),
        ("cuda.matmul.fp32_precision", "ieee", "highest"),
        ("cuda.matmul.fp32_precision", "tf32", "high"),
        ("cuda.matmul.allow_tf32", False, "highest"),
        ("cuda.matmul.allow_tf32", True, "medium"),
        ("cudnn.allow_tf32", False, "highest"),
        ("cudnn.allow_tf32", True, "medium"),
        ("cudnn.conv.fp32_precision", "ieee", "highest"),
        ("cudnn.conv.fp32_precision", "tf32", "medium"),
        ("mkldnn.matmul.fp32_precision", "ieee", "medium"),
    ],
)
def test_the_device_obeys_the_flags(restored, flag, value, name):
    exec(f"torch.backends.{flag} = {value!r}")
    assert torch.get_float32_matmul_precision() == name
    assert _C.precision() == precision._LEVELS[name].value


@pytest.mark.parametrize("name", ["medium", "high", "highest"])
def test_saving_and_restoring_allow_tf32_changes_nothing(restored, name):
    torch.set_float32_matmul_precision(name)
    saved = torch.backends.cuda.matmul.allow_tf32
    for value in (not saved, saved):
        torch.backends.cuda.matmul.allow_tf32 = value
        assert torch.backends.cuda.matmul.allow_tf32 == value
    assert torch.get_float32_matmul_precision() == name


def test_a_block_of_flags_and_a_trace_leave_nothing_behind(restored, fresh_dynamo):
    with torch.backends.flags(fp32_precision="ieee"):
        assert _C.precision() == Precision.HIGHEST.value
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert _C.precision() == Precision.HIGHEST.value
    assert settings() == (Precision.DEFAULT, "highest")
    torch.set_float32_matmul_precision("medium")
    function = torch.compile(lambda x: x + 1, backend="tpu")
    assert function(torch.zeros((), device="tpu")).item() == 1
    assert _C.precision() == Precision.DEFAULT.value


@pytest.mark.parametrize(("name", "level"), list(zip(["medium", "high", "highest"], Precision, strict=True)))
def test_the_device_follows_pytorchs_setter(restored, name, level):
    torch.set_float32_matmul_precision(name)
    assert torch.get_float32_matmul_precision() == name
    with torch.tpu.precision(Precision.HIGH):
        assert _C.precision() == Precision.HIGH.value
    assert _C.precision() == level.value


@pytest.mark.filterwarnings("ignore:.*is not one of")
def test_an_unknown_name_changes_nothing(restored):
    torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("utmost")
    assert _C.precision() == Precision.HIGH.value


def test_slower_precisions_warn_once_on_a_tpu_and_never_on_the_host(restored, monkeypatch, recwarn):
    monkeypatch.setattr(precision, "_has_warned", False)
    for kind, count in [("host", 0), ("tpu", 1)]:
        monkeypatch.setattr(startup, "_choice", selection.Choice(kind, "a test says so"))
        for name in ["medium", "high", "highest"]:
            torch.set_float32_matmul_precision(name)
        assert len(recwarn) == count
    assert "3 bfloat16 passes" in str(recwarn[0].message)


def test_the_host_computes_in_full_float32(mode):
    x = torch.randn(32, 32)
    torch.testing.assert_close((x.to("tpu") @ x.to("tpu")).cpu(), x @ x)


def test_emulation_rounds_products_but_not_linear_algebra():
    code = """
        import torch
        torch.manual_seed(0)
        x = torch.randn(160, 160)
        on_device = x.to("tpu")

        def error(function):
            exact = function(x.double())
            return ((function(on_device).cpu() - exact).norm() / exact.norm()).item()

        torch.testing.assert_close((on_device @ on_device).cpu(), x.bfloat16().float() @ x.bfloat16().float(),
                                   atol=1e-4, rtol=1e-5)
        assert error(lambda a: torch.linalg.qr(a).Q) < 1e-4
        for name, low, high in [("medium", 1e-3, 1e-2), ("high", 2e-6, 3e-5), ("highest", 0, 1e-6)]:
            torch.set_float32_matmul_precision(name)
            assert low < error(lambda a: a @ a) < high, name
    """
    run_python(code, {"TORCH_TPU_EMULATE_PRECISION": 1})


def test_bfloat16_products_of_a_transposed_operand(mode):
    x = torch.randint(-2, 3, (2, 64, 64)).bfloat16()
    on_device = x.to("tpu")
    assert torch.equal((on_device.mT @ on_device).cpu(), x.mT @ x)
    assert torch.equal((on_device[0].mT @ on_device[1]).cpu(), x[0].mT @ x[1])
