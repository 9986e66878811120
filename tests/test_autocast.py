"""torch.autocast("tpu") and GradScaler."""

import concurrent.futures
import copy

import pytest
import torch
from torch.nn import functional


def ones(dtype=torch.float32):
    return torch.ones(4, 4, dtype=dtype).to("tpu")


def test_every_op_that_cuda_casts_is_cast():
    def ops_with(key):
        names = torch._C._dispatch_get_all_op_names()
        chosen = (name for name in names if name.startswith("aten::") and "cudnn" not in name)
        return {name for name in chosen if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}

    # Those that take the names of dimensions call the ones that take numbers. With 2.11, CUDA lacks rms_norm.
    theirs = {name for name in ops_with("AutocastCUDA") if "name" not in name.lower()} | {"aten::rms_norm"}
    assert ops_with("AutocastPrivateUse1") == theirs


def test_each_policy(mode):
    wide, narrow = ones(), ones(torch.bfloat16)
    with torch.autocast("tpu"):
        results = {
            torch.bfloat16: [
                wide @ narrow,
                functional.linear(wide, wide),
                torch.einsum("ij,jk", wide, wide),
                narrow + narrow,
                narrow[0].dot(narrow[0]),
                narrow.sum(dtype=torch.bfloat16),
            ],
            torch.float32: [
                narrow.exp(),
                narrow**2,
                narrow.softmax(0),
                narrow.sum(),
                narrow.norm(),
                functional.layer_norm(narrow, (4,), wide[0]),
                narrow[0].dot(wide[0]),
                wide.cpu() @ wide.cpu(),
            ],
            torch.float64: [wide.double() @ wide.double()],
            torch.int64: [wide.long().sum()],
        }
    for dtype, tensors in results.items():
        assert [tensor.dtype for tensor in tensors] == [dtype] * len(tensors)


def test_blocks_nest():
    x = ones()
    with torch.autocast("tpu", torch.float16):
        with torch.autocast("tpu", enabled=False):
            assert (x @ x).dtype == torch.float32
        with torch.autocast("tpu"):
            assert (x @ x).dtype == torch.float16
    assert (x @ x).dtype == torch.float32


def test_a_new_thread_also_defaults_to_bfloat16():
    def multiply():
        with torch.autocast("tpu"):
            return (ones() @ ones()).dtype

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(multiply).result() == torch.bfloat16


def test_gradients_match_the_cpus_autocast(mode):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)), torch.randn(4, 8)

    def gradients(device):
        placed = copy.deepcopy(model).to(device)
        with torch.autocast(device):
            loss = placed(x.to(device)).float().square().sum()
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, list(placed.parameters()))]

    torch.testing.assert_close(gradients("tpu"), gradients("cpu"), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("initial_scale", "weight_after", "scale_after"), [(4.0, 0.5, 8.0), (2.0**20, 1.0, 2.0**19)])
def test_grad_scaler_skips_only_a_step_that_overflows(mode, initial_scale, weight_after, scale_after):
    weight = torch.nn.Parameter(ones())
    optimizer = torch.optim.SGD([weight], lr=0.125)
    scaler = torch.amp.GradScaler("tpu", init_scale=initial_scale, growth_interval=1)
    with torch.autocast("tpu", torch.float16):
        loss = (ones() @ weight).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(weight.detach().cpu(), torch.full((4, 4), weight_after))
    assert scaler.get_scale() == scale_after
