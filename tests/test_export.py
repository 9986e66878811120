"""Exported programs run on the device, and a model's StableHLO runs in JAX."""

import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support import assert_one_native_call, assert_same, compiled, moved, run_python

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

# A process with no PyTorch in it.
IN_JAX = """
    import pathlib, sys
    import jax, numpy
    from jax.extend.backend import get_backend
    from safetensors.numpy import load_file

    jax.config.update("jax_enable_x64", True)
    folder = pathlib.Path(sys.argv[1])
    inputs = list(numpy.load(folder / "inputs.npz").values())
    weights = [weight for _, weight in sorted(load_file(folder / "weights.safetensors").items())]
    program = get_backend().compile_and_load((folder / "module.mlir").read_text(), jax.devices()[:1])
    numpy.savez(folder / "outputs.npz", *program.execute([jax.device_put(each) for each in inputs + weights]))
    assert "torch" not in sys.modules
"""


def run_in_jax(module, inputs, folder):
    import numpy

    module.save(folder)
    numpy.savez(folder / "inputs.npz", *inputs)
    run_python(IN_JAX, args=[folder])
    return [torch.from_numpy(output) for output in numpy.load(folder / "outputs.npz").values()]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=2):
        self.calls.add_(1)
        y = self.linear(x) * scale + torch.tensor([1.0, 2.0, 3.0, 4.0]).to(x.device) + torch.arange(4, device=x.device)
        return {"y": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)).T}


@pytest.mark.parametrize("traced_on", ["cpu", "tpu"])
def test_an_exported_program_runs_on_the_device(traced_on, tmp_path):
    model, rows = Gated().requires_grad_(False), torch.export.Dim("rows")
    program = torch.export.export(model.to(traced_on), (torch.randn(3, 4).to(traced_on),), dynamic_shapes=[{0: rows}])
    torch.export.save(program, tmp_path / "model.pt2")
    module = move_to_device_pass(torch.export.load(tmp_path / "model.pt2"), "tpu:0").module()
    x, on_device = torch.randn(5, 4), compiled(module)
    expected = model.cpu()(x)
    assert_same([module(x.to("tpu")), on_device(x.to("tpu"))], [expected] * 2)
    assert_one_native_call(on_device, x.to("tpu"))


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_control_flow_constants_and_updates_run_in_jax(device, tmp_path):
    model, x = Gated(), torch.randn(3, 4)
    module = torch.tpu.export.to_stablehlo(model.to(device), (x.to(device),), {"scale": 3})
    assert "stablehlo.if" in module.text
    assert module.updated == ["calls"]
    assert_same(run_in_jax(module, [x], tmp_path), [model.cpu()(x, 3)["y"], torch.ones(())])


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = GPT2LMHeadModel(
            GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=32, bos_token_id=0, eos_token_id=0)
        )

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def test_a_language_model_runs_in_jax(tmp_path):
    model, ids = Logits(), torch.randint(32, (2, 7))
    with pytest.raises(RuntimeError, match=r"model\.eval\(\)"):
        torch.tpu.export.to_stablehlo(model, moved([ids], "cpu"))
    module = torch.tpu.export.to_stablehlo(torch.export.export(model.eval(), (ids,)))
    assert_same(run_in_jax(module, [ids], tmp_path), [model(ids)])
