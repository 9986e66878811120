"""Every attribution method of Captum, and SHAP, grad-cam and nnsight, against the CPU."""

import copy
import gc
import inspect
import resource
from pathlib import Path

import captum.attr
import numpy as np
import pytest
import torch
from captum import attr
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.ecosystem import NO_TORCHVISION
from tests.support import assert_same, counted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

METHODS = {
    name: method
    for name, method in vars(captum.attr).items()
    if inspect.isclass(method)
    and issubclass(method, attr.Attribution)
    and hasattr(method, "attribute")
    and not name.endswith("Attribution")
}
# They draw on the device, whose numbers are not the CPU's, or are told to here.
STOCHASTIC = {"FeaturePermutation", "LayerFeaturePermutation", "KernelShap", "Lime", "NoiseTunnel"}


@pytest.fixture(autouse=True)
def highest_precision():
    with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        yield


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).eval(), torch.randn(2, 1, 4, 4)


def attribute(name, model, x, samples):
    method, model = METHODS[name], copy.deepcopy(model).to(x.device)
    if "LRP" in name:
        model[5].rule = captum.attr._utils.lrp_rules.EpsilonRule()
    if name == "LayerFeaturePermutation":
        # It applies the target twice.
        return method(lambda x: model(x)[:, 1], model[3]).attribute(x)
    if name == "NoiseTunnel":
        return method(attr.Saliency(model)).attribute(x, target=1, nt_samples=samples, stdevs=0.3)
    explainer = method(model, model[3]) if "layer" in inspect.signature(method.__init__).parameters else method(model)
    quadrants = torch.arange(4).view(1, 1, 2, 2).repeat_interleave(2, 2).repeat_interleave(2, 3).to(x.device)
    most_active = tuple(map(int, np.unravel_index(model[:4](x)[0].argmax().item(), (4, 2, 2))))
    offered = {
        "target": 1,
        "baselines": torch.cat([x * 0, x.flip(3) / 4]) if "DeepLiftShap" in name or "GradientShap" in name else 0.25,
        "neuron_selector": most_active,
        "sliding_window_shapes": (1, 2, 2),
        "feature_mask": quadrants,
        "n_steps": 8,
        "n_samples": samples if name in STOCHASTIC else 4,
        "perturbations_per_eval": 1 if "Permutation" in name or name not in STOCHASTIC else 50,
    }
    wanted = inspect.signature(explainer.attribute).parameters
    return explainer.attribute(x, **{key: value for key, value in offered.items() if key in wanted})


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"LimeBase"}))
def test_captum(network, name, mode):
    model, x = network
    results = []
    for device in ("tpu", "cpu"):
        torch.manual_seed(0)
        np.random.seed(0)
        results.append(attribute(name, model, x.to(device).requires_grad_(), samples=2000))
    spread = results[1].abs().max().item()
    assert spread > 0 or name == "Lime"
    assert_same(*results, rtol=0, atol=0.1 * spread if name in STOCHASTIC else 1e-5)


@pytest.mark.parametrize("kind", ["ablation", "gradients"])
def test_captums_attribution_of_a_language_model(kind):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    results = []
    for device in ("tpu", "cpu"):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
        prompt = attr.TextTokenInput("Dave lives in Paris and", tokenizer)
        if kind == "ablation":
            result = attr.LLMAttribution(attr.FeatureAblation(model), tokenizer).attribute(
                prompt, target=" speaks French"
            )
        else:
            method = attr.LLMGradientAttribution(attr.LayerIntegratedGradients(model, model.transformer.wte), tokenizer)
            result = method.attribute(prompt, target=" speaks French", n_steps=4)
        results.append(result.token_attr)
    # These are differences of sums over 50,257 logits near -100, in float32.
    assert_same(*results, rtol=0, atol=1e-3 * results[1].abs().max().item())


@pytest.mark.parametrize("kind", ["DeepExplainer", "GradientExplainer"])
def test_shap(network, kind):
    import shap

    model, x = network
    values = []
    for device in ("tpu", "cpu"):
        explainer = getattr(shap, kind)(copy.deepcopy(model).to(device), torch.cat([x * 0, -x]).to(device))
        values.append(
            explainer.shap_values(x.to(device), **({} if kind == "DeepExplainer" else {"nsamples": 20, "rseed": 0}))
        )
    np.testing.assert_allclose(*values, atol=1e-5)


@pytest.mark.parametrize("kind", ["GradCAM", "GradCAMPlusPlus", "ScoreCAM", "AblationCAM", "FullGrad"])
def test_grad_cam(network, kind):
    pytorch_grad_cam = pytest.importorskip("pytorch_grad_cam", reason=NO_TORCHVISION)

    model, x = network
    maps = []
    for device in ("tpu", "cpu"):
        own = copy.deepcopy(model).to(device)
        with getattr(pytorch_grad_cam, kind)(own, [own[0]]) as cam:
            maps.append(cam(x.to(device), None))
    np.testing.assert_allclose(*maps, atol=1e-4)


def test_nnsight(network, mode):
    from nnsight import NNsight

    model, x = network
    results = []
    for device in ("tpu", "cpu"):
        traced = NNsight(copy.deepcopy(model).to(device))
        with traced.trace(x.to(device)):
            traced[1].output[:, 0] = 0
            hidden = traced[3].output.save()
            output = traced.output.save()
        results.append((hidden, output))
    assert results[0][0].device.type == "tpu"
    assert_same(*results, rtol=0, atol=1e-5)


def test_a_thousand_calls_with_changing_scalars_leave_memory_flat(network, mode):
    model, x = network
    method, x = attr.IntegratedGradients(copy.deepcopy(model).to("tpu")), x.to("tpu")

    def run(calls):
        for call in calls:
            method.attribute(x * (1 + call / 977), baselines=call / 1013, target=1, n_steps=4).sum().item()
        gc.collect()
        return torch.tpu.memory_allocated(), int(
            Path("/proc/self/statm").read_text().split()[1]
        ) * resource.getpagesize()

    on_device, resident = run(range(1, 100))
    with counted() as growth:
        later_on_device, later_resident = run(range(100, 1100))
    assert (later_on_device, growth["programs"]) == (on_device, 0)
    assert later_resident - resident < 8 << 20
