"""The offline target h100, against XLA's real CUDA compiler."""

import json
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.tpu import offline

from tests.support import counted, run_python
from tests.test_offline import GIB, LLAMA_3_8B, check, meta

MIB = 1 << 20


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64, torch.complex64])
def test_one_kernel_moves_its_operands_and_its_result(dtype):
    x = meta(1024, 1024, dtype=dtype)
    report = offline.compile(lambda x, y: x * y + x, (x, x.clone()), " H100-1")
    # The fence on a complex product reads one hidden zero.
    assert (report.target, report.kernels, report.bytes_accessed) == ("h100", 1, 3 * x.nbytes + 8 * dtype.is_complex)
    assert (report.argument_bytes, report.output_bytes, report.peak_hbm_bytes) == (2 * x.nbytes, x.nbytes, 3 * x.nbytes)
    assert (report.fits, report.estimated_seconds, report.flops) == (True, None, None)
    assert 74 * GIB < report.hbm_limit_bytes < 80 * GIB


def test_bytes_are_charged_to_lines():
    model = nn.Linear(512, 4096, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        y = model(x)
        y.sort().values.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with counted() as growth:
        report = offline.compile(step, (torch.ones(256, 512),), "h100")
    assert growth["launches"] == 0
    product, loss, update = (f"{__file__}:{step.__code__.co_firstlineno + offset}" for offset in (1, 2, 3))
    moved = {(cost.op, cost.source): cost.bytes_accessed for cost in report.costliest_ops}
    assert moved["addmm", product] >= model.weight.nbytes + 4 * MIB
    assert moved["sort", loss] >= 4 * 4 * MIB
    assert {f"{product}, backward", update} <= {source for _, source in moved}
    assert sum(moved.values()) == report.bytes_accessed
    assert sum(cost.instructions for cost in report.costliest_ops) == report.kernels
    assert all(text in str(report) for text in ("h100, one device: fits", f"{report.kernels} kernels", loss))
    assert json.loads(json.dumps(report.to_dict()))["kernels"] == report.kernels


def test_too_big_is_a_verdict():
    x = meta(25 << 20, 1024)
    report = offline.compile(lambda x: x * 2, (x,), "h100")
    assert (report.fits, report.excess_bytes) == (False, 100 * GIB - report.hbm_limit_bytes)
    assert offline.compile(lambda x: x.mul_(2), (x,), "h100").fits
    temporary = offline.compile(lambda x: (x @ x.t()).softmax(1) @ x, meta(250_000, 128), "h100")
    assert (temporary.fits, temporary.temporary_bytes > 100 * GIB) == (False, True)


def test_a_loop_moves_its_bytes_at_each_pass():
    def stack(rows, x):
        return scan(lambda x, row: ((x @ x + row).tanh(), x[0, 0].clone()), x, rows)[0]

    few, many = (
        offline.compile(torch.compile(stack, fullgraph=True, dynamic=False), (meta(n, 512), meta(512, 512)), "h100")
        for n in (8, 32)
    )
    assert many.bytes_accessed == pytest.approx(4 * few.bytes_accessed, rel=0.1)
    assert many.kernels == few.kernels


def test_a_product_that_triton_cannot_tile_is_compiled_without_it():
    def product(x, y, z):
        rows, others = x.mT.reshape(25, 10), z.mT.reshape(25, 5)
        return (rows @ y.t()).view(5, 5, 128).mT.contiguous(), others.t() @ rows, others @ y[:5], rows

    inputs = (torch.ones(5, 10, 5), torch.ones(128, 10), torch.ones(5, 5, 5))
    assert offline.compile(product, inputs, "h100").fits
    with (
        torch.tpu.compiler.custom_compiler_options({"xla_gpu_enable_triton_gemm": "true"}),
        pytest.raises(RuntimeError, match="tile sizes"),
    ):
        offline.compile(product, inputs, "h100")


def test_nothing_is_cached_ahead():
    with pytest.raises(ValueError, match="tuned on the device"):
        offline.compile(torch.sin, (torch.ones(4),), "h100", cache=True)


@pytest.mark.parametrize("count", [3, 16])
def test_collectives_span_as_many_cards_as_there_are_ranks(count):
    def step(x):
        dist.all_reduce(x)
        dist.broadcast(x, 1)
        parts = [torch.empty_like(x) for _ in range(count)]
        dist.all_gather(parts, x)
        dist.reduce_scatter(x, parts)
        dist.all_to_all_single(mixed := torch.empty_like(x), x)
        return mixed

    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        report = offline.compile(step, (meta(48, 1024),), "h100")
        with pytest.raises(ValueError, match=f"span {count} ranks, but h100-8 has 8 devices"):
            offline.compile(step, (meta(48, 1024),), "h100-8")
    finally:
        dist.destroy_process_group()
    assert {"all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"} <= {
        cost.op for cost in report.costliest_ops
    }


def test_the_check_command(tmp_path, capsys):
    transformers.LlamaConfig(**LLAMA_3_8B | {"num_hidden_layers": 1}).save_pretrained(tmp_path)
    table = check(capsys, tmp_path, "--target", "h100", "--length", 128)
    assert "Compiled by XLA's CUDA plugin for one device, and not run" in table
    assert re.search(r"^Target +Fits +HBM +Limit +Kernels +Moved\nh100 +yes ", table, re.MULTILINE)
    assert "modeling_llama.py" in table
    result = json.loads(check(capsys, tmp_path, "--target", "h100-8", "--train", "--fsdp", "--length", 128, "--json"))
    assert result["reports"][0]["argument_bytes"] == pytest.approx(3 * 2 * result["parameters"] / 8, rel=0.05)


@pytest.mark.parametrize("choice", [("--dtypes", "f32,i64", "--padded"), ("--dtypes", "bf16,c64")])
@pytest.mark.slow
def test_a_sample_of_the_ops_compiles(choice):
    """`make conformance-h100` does every row."""
    code = "import sys; from tests.opinfo.sweep import main; sys.exit(main(sys.argv[1:]))"
    sample = ("--every", 29, "--max-samples", 1, "--variants", "plain,grad", "--jobs", 0)
    run_python(code, {"TORCH_TPU_CHECK_TARGET": "h100"}, args=(*sample, *choice))
