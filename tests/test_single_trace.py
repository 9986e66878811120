"""torch.tpu.optimizers, against the optimizers of torch.optim on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.tpu.optimizers import AdamW, Muon, Sgd, SingleTraceTrainer
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support import assert_one_native_call, assert_same, compiled, moved

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

PAIRS = {
    "AdamW": (AdamW(0.01, use_bfloat16_moments=False), torch.optim.AdamW, {"lr": 0.01}, 1e-5),
    "AdamW bf16": (AdamW(0.01), torch.optim.AdamW, {"lr": 0.01}, 1e-3),
    "amsgrad": (
        AdamW(0.01, beta2=0.5, use_bfloat16_moments=False, amsgrad=True, maximize=True),
        torch.optim.AdamW,
        {"lr": 0.01, "betas": (0.9, 0.5), "amsgrad": True, "maximize": True},
        1e-5,
    ),
    "Sgd": (Sgd(0.1), torch.optim.SGD, {"lr": 0.1}, 1e-5),
    "damped": (
        Sgd(0.1, 0.9, 0.5, 0.1),
        torch.optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
        1e-5,
    ),
    "Nesterov": (Sgd(0.1, 0.9, nesterov=True), torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}, 1e-5),
    "Muon": (Muon(0.01), torch.optim.Muon, {"lr": 0.01}, 1e-3),
}


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8, affine=False), nn.Tanh(), nn.Linear(8, 3, bias=False)
    )


@pytest.mark.parametrize(("optimizer", "reference", "settings", "tolerance"), PAIRS.values(), ids=PAIRS)
def test_a_step_is_one_program(optimizer, reference, settings, tolerance):
    net = small_net()
    on_device, theirs = copy.deepcopy(net).to("tpu"), reference(net.parameters(), **settings)
    trainer = SingleTraceTrainer(on_device, optimizer, compiled)
    batches = [(torch.randn(16, 6), torch.randn(16, 3)) for _ in range(4)]
    step = trainer.make_compiled_train_step(*moved(batches[0]))
    for index, (x, y) in enumerate(batches):
        theirs.zero_grad()
        expected = F.mse_loss(net(x), y)
        expected.backward()
        theirs.step()
        loss = assert_one_native_call(step, *moved((x, y))) if index > 1 else step(*moved((x, y)))
        assert_same(loss, expected, atol=tolerance, rtol=tolerance)
    assert_same(on_device.state_dict(), net.state_dict(), atol=tolerance, rtol=tolerance)
    assert_same(trainer.params, dict(on_device.named_parameters()))
    assert trainer.param_group.opt_steps["0_weight"].item() == 4 + (not isinstance(optimizer, AdamW))


def test_with_no_optimizer_a_step_sets_the_gradients_of_a_language_model():
    config = GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32, n_positions=16, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()
    model.transformer.wpe.requires_grad_(False)
    on_device, ids = copy.deepcopy(model).to("tpu"), torch.randint(32, (2, 7))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    backend = torch._dynamo.lookup_backend("tpu")
    loss = SingleTraceTrainer(on_device, compile_fn=backend).make_compiled_train_step(moved(batch))(moved(batch))
    expected = model(**batch).loss
    expected.backward()
    assert_same(loss, expected)
    assert_same([param.grad for param in on_device.parameters()], [param.grad for param in model.parameters()])


def test_other_shapes_and_settings_are_traced_again():
    net, optimizer = nn.Linear(2, 1, bias=False).to("tpu"), Sgd(1.0)
    nn.init.zeros_(net.weight)
    trainer = SingleTraceTrainer(
        net, optimizer, compute_loss_fn=lambda model, args, _: model(*args).view(len(args[0])).sum()
    )
    with pytest.raises(ValueError, match="compile_fn"):
        trainer.make_compiled_train_step(torch.ones(3, 2).to("tpu"))
    step = trainer.make_compiled_train_step(torch.ones(3, 2).to("tpu"), compile_fn=torch.compile)
    step(torch.ones(3, 2).to("tpu"))
    step((torch.ones(5, 2).to("tpu"),))
    optimizer.defaults["lr"] = 10.0
    step(torch.ones(3, 2).to("tpu"))
    assert net.weight.tolist() == [[-38, -38]]


def test_scaled_and_overflowed_gradients():
    overflowed = torch.ones(()).to("tpu")
    optimizer = Sgd(1.0, 0.9, grad_scale=torch.tensor([4.0]).to("tpu"), found_inf=overflowed)
    group = optimizer.init_param_group({"a.b": torch.zeros(2).to("tpu")})
    assert optimizer.step(group, {"a_b": torch.full((2,), torch.inf).to("tpu")}) is group
    overflowed.zero_()
    optimizer.step(group, {"a_b": torch.full((2,), 8.0).to("tpu")})
    assert (group.params["a_b"].tolist(), group.opt_steps["a_b"].item()) == ([-2, -2], 2)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="2-D parameters, but bias"):
        Muon().init_param_group(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="differ only"):
        Sgd().init_param_group({"a.b": torch.ones(1), "a_b": torch.ones(1)})
    with pytest.raises(KeyError, match=r"a\.b"):
        Sgd().step(Sgd().init_param_group({"a.b": torch.ones(1)}), {"a.b": torch.ones(1)})
    with pytest.raises(ValueError, match="lr must be"):
        AdamW(lr=-1)
