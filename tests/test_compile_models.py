"""Real architectures train and generate under torch.compile as they do in eager mode."""

import copy

import pytest
import torch
import transformers

from tests.support import assert_same, compiled, counted, donors_in, moved

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.loss_type = "ForCausalLM"  # Unset, it is logged, which no graph can hold on any device.
    ids = torch.randint(1000, (2, 12))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def bert():
    config = transformers.BertConfig(
        num_hidden_layers=2, hidden_size=64, num_attention_heads=4, intermediate_size=128, vocab_size=500
    )
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": torch.randint(500, (2, 12)), "attention_mask": mask, "labels": torch.randint(500, (2, 12))}
    return transformers.BertForMaskedLM(config), batch


def resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    batch = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(10, (4,))}
    model = transformers.ResNetForImageClassification(config)
    # One rounding that takes a number across ReLU's corner changes the gradients by a few percent.
    for layer in list(model.modules()):
        if isinstance(getattr(layer, "activation", None), torch.nn.ReLU):
            layer.activation = torch.nn.SiLU()
    return model, batch


def train(model, wrap, batch):
    """With dropout, whose masks are the same in eager mode and compiled."""
    model = copy.deepcopy(model).to("tpu").train()
    forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=1e-4)
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        with counted() as growth:
            loss = forward(**batch).loss
            loss.backward()
        yield loss, [param.grad for param in model.parameters()], list(model.buffers()), growth["launches"]
        optimizer.step()


@pytest.mark.parametrize("build", [distilgpt2, bert, resnet18])
@pytest.mark.slow
def test_training_matches_eager_mode(build):
    torch.manual_seed(0)
    model, batch = build()
    eager = [moved(step, "cpu") for step in train(model, lambda model: model, moved(batch))]
    counts = []
    for (loss, grads, buffers, launches), expected in zip(train(model, compiled, moved(batch)), eager, strict=True):
        counts.append(launches)
        assert_same((loss, buffers), (expected[0], expected[2]), atol=1e-4, rtol=1e-4)
        for grad, wanted in zip(grads, expected[1], strict=True):
            assert (grad.cpu() - wanted).norm() <= 1e-3 * wanted.norm() + 1e-5
    # Once the weights have moved: forward, backward, and the gradients that autograd makes up for the two outputs.
    assert counts[-1] == 4


def test_generate_with_a_static_cache_compiles_its_decode_step_once():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    expected = model.generate(prompt, **settings)
    model.to("tpu")
    with torch.tpu.explain() as explanation:
        for _ in range(2):
            assert_same(model.generate(prompt.to("tpu"), cache_implementation="static", **settings), expected)
    in_graphs = [entry for entry in explanation.entries if entry.reason == "compile_mode_execution"]
    (program,) = [entry for entry in in_graphs if entry.kind == "compile"]
    assert len(donors_in(program.stablehlo)) >= 2 * model.config.n_layer
    assert len(in_graphs) == 1 + 2 * 11
