"""A training step that repeats is one launch, in DeferAndFuse and under mode="reduce-overhead"."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from systolic import _C
from tests.support import assert_same, counted, run_python

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
FUSE = torch.tpu.EagerMode.DEFER_AND_FUSE


def make_model(layers=4):
    """Deep enough for its layers to be cut as repeats."""
    torch.manual_seed(0)
    blocks = [(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Tanh()) for _ in range(2 * layers)]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def usual(model, optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def clipped(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def by_hand(model, optimizer, loss):
    # On a busy machine autograd's thread may still hold the gradients at the cut, which makes them outputs.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.sub_(gradient, alpha=0.1)


def penalized(model, optimizer, loss):
    (gradient,) = torch.autograd.grad(loss, model[-1][0].bias, create_graph=True)
    usual(model, optimizer, loss + gradient.square().sum())


def train(device, finish, *, compiles=False, compiles_update=False, reads=True, layers=4):
    """Returns the losses and the weights, and the counts of the last four steps."""
    model = make_model(layers).to(device)
    forward = torch.compile(model, mode="reduce-overhead") if compiles else model
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    if compiles_update:
        optimizer.step = torch.compile(optimizer.step, mode="reduce-overhead")
    losses = []

    def steps(count):
        for _ in range(count):
            loss = (forward(torch.randn(8, 128).to(device)) - 1).square().mean()
            finish(model, optimizer, loss)
            losses.append(loss.item() if reads else loss.detach())

    steps(3)
    _C.settle()
    with counted() as growth:
        steps(4)
    return (list(map(float, losses)), model.state_dict()), growth


@pytest.mark.parametrize(
    ("finish", "compiles"), [*itertools.product([usual, clipped, by_hand], [False, True]), (penalized, False)]
)
def test_a_step_is_one_launch(finish, compiles):
    with torch.tpu.set_eager_mode(torch.tpu.eager_mode if compiles else FUSE):
        results, growth = train("tpu", finish, compiles=compiles)
    assert (growth["launches"], growth["programs"]) == (4, 0)
    assert_same(results, train("cpu", finish)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("reads", [True, False])
def test_a_compiled_optimizer_joins_the_step(reads):
    results, growth = train("tpu", usual, compiles=True, compiles_update=True, reads=reads, layers=1)
    assert (growth["launches"], growth["programs"]) == (4, 0)
    assert_same(results, train("cpu", usual, layers=1)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True], ids=["fuse", "reduce-overhead"])
def test_a_step_of_many_small_tensors_is_one_launch_at_each_new_length(compiles):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(35))).to("tpu")
    forward = torch.compile(model, mode="reduce-overhead") if compiles else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.tpu.set_eager_mode(torch.tpu.eager_mode if compiles else FUSE):
        for length in range(20, 28):
            batch = torch.ones(2, length, 4)
            with counted() as growth:
                usual(model, optimizer, forward(batch.to("tpu")).square().mean())
    assert (growth["launches"], growth["programs"]) == (1, 0)


def test_strict_is_strict_again_after_a_compiled_step():
    train("tpu", usual, compiles=True, layers=1)
    x = torch.ones(3, device="tpu")
    with counted() as growth:
        x.sin().cos().tan()
    assert growth["launches"] == 3


def test_each_accumulated_batch_is_one_launch():
    def run(device):
        model = make_model().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            with counted() as growth:
                for _ in range(3):
                    model(torch.randn(8, 128).to(device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), growth

    with torch.tpu.set_eager_mode(FUSE):
        weights, growth = run("tpu")
    assert (growth["launches"], growth["programs"]) == (3, 0)
    assert_same(weights, run("cpu")[0], rtol=1e-3, atol=1e-4)


def test_two_optimizers_share_the_launch():
    model = make_model(1).to("tpu")
    optimizers = [torch.optim.SGD(block.parameters(), 0.1) for block in model]
    with torch.tpu.set_eager_mode(FUSE):
        for _ in range(3):
            with counted() as growth:
                model(torch.ones(8, 128, device="tpu")).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
                model.zero_grad()
    assert (growth["launches"], growth["programs"]) == (1, 0)


def test_a_bad_index_is_raised_though_its_loss_is_dropped():
    table = nn.Embedding(4, 4).to("tpu")
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    with torch.tpu.set_eager_mode(FUSE):
        for index in (0, 1, 2, 9):
            table(torch.tensor([index]).to("tpu")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        with pytest.raises(IndexError, match="out of range"):
            torch.tpu.synchronize()


def cut_reasons(step, count):
    with torch.tpu.set_eager_mode(FUSE):
        for number in range(count - 1):
            step(number)
        torch.tpu.synchronize()
        with torch.tpu.explain() as report:
            step(count - 1)
            torch.tpu.synchronize()
    return {entry.reason for entry in report.entries if entry.kind == "cut"}


def test_steps_that_keep_changing_share_the_programs_of_their_loops():
    weight = torch.ones(4, device="tpu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(number):
        x = weight
        for _ in range(100 + number % 8):
            x = (x * weight).tanh()
        usual(None, optimizer, x.sum())

    assert "repeated_op_heuristic" in cut_reasons(step, 10)


def test_a_new_model_is_not_judged_by_the_steps_of_others():
    with torch.tpu.set_eager_mode(FUSE):
        for depth in range(1, 10):
            model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))).to("tpu")
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                with counted() as growth:
                    usual(model, optimizer, model(torch.ones(2, 2).to("tpu")).sum())
    assert growth["launches"] == 1


def test_checkpointing_keeps_the_cuts_that_free_its_activations():
    model = make_model(8).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(_):
        x = torch.ones(8, 128, device="tpu")
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        usual(model, optimizer, x.sum())

    assert "repeated_op_heuristic" in cut_reasons(step, 4)


def test_a_loop_after_training_is_not_held_back():
    with torch.tpu.set_eager_mode(FUSE):
        train("tpu", usual, reads=False, layers=1)
        x = torch.ones(4, device="tpu")
        for _ in range(200):
            x = x.sin() + 1
        assert torch.tpu.stats()["pending_ops"] <= 128


def test_a_step_that_may_not_fit_fails_before_its_update():
    run_python(
        """
        import pytest, torch
        model = torch.nn.Linear(64, 64).to("tpu")
        optimizer, kept = torch.optim.Adam(model.parameters()), []

        def step(rows):
            kept.append(model(torch.ones(1, 64, device="tpu").expand(rows, 64)).exp())
            kept.append(kept[-1] * 2)
            kept[-1].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            kept[-1].sum().item()
            kept.clear()

        for _ in range(3):
            step(8)
        with pytest.raises(torch.OutOfMemoryError):
            step(10_000)
        assert optimizer.state[model.weight]["step"] == 3
        """,
        {"TORCH_TPU_MEMORY_LIMIT": "4MiB", "TORCH_TPU_DEFER_AND_FUSE": "1"},
    )
