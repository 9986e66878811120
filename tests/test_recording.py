"""Private recorders: a function's ops on placeholders become a program, not launches."""

import pytest
import torch
import torch.nn.functional as F

from systolic import testing
from systolic.recording import Recording
from tests.support import counted

pytestmark = pytest.mark.usefixtures("mode")


def test_recording_launches_nothing_and_a_call_is_one_launch():
    weight = torch.randn(4, 3)
    captured = weight.to("tpu")
    with counted() as growth:
        recording = Recording(lambda x: {"y": (x @ captured).tanh(), "row": x[1]}, torch.empty(2, 4, device="meta"))
    assert growth["launches"] == 0
    assert "stablehlo.dot_general" in recording.stablehlo
    for upload in (lambda x: x.to("tpu"), lambda x: x.T.contiguous().to("tpu").T, testing.upload_padded):
        x = torch.randn(2, 4)
        on_device = upload(x)
        with counted() as growth:
            results = recording(on_device)
        assert growth["launches"] == 1
        torch.testing.assert_close(results, {"y": (x @ weight).tanh(), "row": x[1]}, check_device=False)


def test_placeholders_hold_no_data():
    before = torch.accelerator.memory_allocated()
    recording = Recording(lambda x: (x @ x).sum(), torch.empty(1 << 18, 1 << 18, device="meta"))
    assert "tensor<262144x262144xf32>" in recording.stablehlo
    assert torch.accelerator.memory_allocated() <= before


def test_backward_and_updates_in_place_are_recorded():
    def step(weight, x):
        (grad,) = torch.autograd.grad((x @ weight).square().sum(), weight)
        with torch.no_grad():
            weight.sub_(grad, alpha=0.1)
        return grad

    weight, x = torch.randn(3, 2, requires_grad=True), torch.randn(4, 3)
    recording, on_device = Recording(step, weight, x), weight.detach().to("tpu")
    for _ in range(2):
        torch.testing.assert_close(recording(on_device, x.to("tpu")).cpu(), step(weight, x))
    torch.testing.assert_close(on_device.cpu(), weight.detach())


def test_recorders_nest():
    def outer(x):
        doubled = x * 2
        body = Recording(lambda carry: carry + doubled, x)
        return body(body(x))

    assert Recording(outer, torch.empty(2))(torch.tensor([1.0, 2.0]).to("tpu")).tolist() == [5, 10]


def test_each_call_draws_what_eager_mode_would():
    x = torch.ones(64).to("tpu")
    recording = Recording(F.dropout, x)
    torch.manual_seed(0)
    recorded = [recording(x).tolist() for _ in range(2)]
    torch.manual_seed(0)
    assert recorded == [F.dropout(x).tolist() for _ in range(2)]
    assert recorded[0] != recorded[1]


def test_misuse_is_refused():
    outside, leaked = torch.ones(2).to("tpu"), []
    with pytest.raises(RuntimeError, match="no data to read"):
        Recording(lambda x: x * x.sum().item(), outside)
    with pytest.raises(RuntimeError, match="from outside"):
        Recording(outside.add_, outside)
    recording = Recording(lambda x: leaked.append(x + 1) or x, outside)
    with pytest.raises(RuntimeError, match="holds no data"):
        leaked[0] * 2
    with pytest.raises(ValueError, match="differs in shape"):
        recording(torch.ones(3).to("tpu"))
    assert (outside + 1).tolist() == [2, 2]
