"""Graphs that are captured and replayed, against the same steps run eagerly."""

import contextlib
import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import assert_same, counted

pytestmark = pytest.mark.usefixtures("mode")


def captured(work):
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        result = work()
    return graph, result


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.25), nn.Linear(96, 4))


def batches(count):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(8, 64, generator=generator) for _ in range(count)]


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has no torch.accelerator.Graph")
def test_the_accelerators_graph_runs_nothing_until_it_is_replayed():
    x = torch.zeros(5, device="tpu")
    graph = torch.accelerator.Graph()
    with torch.Stream() as stream, graph:
        assert stream.is_capturing()
        assert torch.tpu.is_current_stream_capturing()
        x += 1
        doubled = x * 2
    assert not torch.tpu.is_current_stream_capturing()
    assert x.tolist() == [0] * 5
    for _ in range(3):
        graph.replay()
    assert (x.tolist(), doubled.tolist()) == ([3] * 5, [6] * 5)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        lambda weights: torch.optim.AdamW(weights, eps=1e-3, capturable=True),
        lambda weights: torch.optim.Adam(weights, eps=1e-3, fused=True, capturable=torch.__version__ >= "2.15"),
    ],
    ids=["sgd", "adamw", "fused"],
)
@pytest.mark.usefixtures("fresh_dynamo")
def test_a_replayed_step_is_one_launch_and_trains_as_eager_steps_do(make_optimizer, compiles):
    def train(replays):
        model = make_model().to("tpu")
        forward, optimizer = torch.compile(model) if compiles else model, make_optimizer(model.parameters())
        x, losses = torch.empty(8, 64, device="tpu"), []

        def step():
            optimizer.zero_grad()
            loss = forward(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        for number, batch in enumerate(batches(6)):
            x.copy_(batch)
            if replays and number == 1:
                graph, loss = captured(step)
            with counted() as growth:
                graph.replay() if replays and number else (loss := step())
            assert not replays or number < 2 or (growth["launches"], growth["ops"], growth["programs"]) == (1, 0, 0)
            losses.append(loss.item())
        return losses, model.state_dict(), [each.grad for each in model.parameters()], torch.tpu.get_rng_state()

    assert_same(train(replays=True), train(replays=False), rtol=1e-4, atol=1e-5)


def test_each_replay_draws_what_eager_mode_would_from_any_generator():
    own = torch.Generator("tpu")

    def draw():
        torch.rand(2, device="tpu")
        return torch.cat([torch.rand(3, device="tpu"), torch.randn(3, device="tpu", generator=own)])

    def seed():
        torch.manual_seed(5)
        own.manual_seed(6)

    graph, result = captured(draw)
    seed()
    expected = [draw().cpu() for _ in range(3)]
    seed()
    for each in expected:
        graph.replay()
        assert_same(result, each)


def test_a_generator_that_the_capture_made_starts_anew_in_each_replay():
    def draw():
        return torch.rand(3, device="tpu", generator=torch.Generator("tpu").manual_seed(3))

    graph, result = captured(draw)
    for _ in range(2):
        graph.replay()
        assert_same(result, draw())


def test_a_checkpointed_layer_draws_the_same_numbers_again():
    x = torch.ones(64, device="tpu", requires_grad=True)

    def work():
        y = checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x)[0]

    graph, (y, gradient) = captured(work)
    graph.replay()
    assert_same(gradient, 2 * y)


def test_writes_through_views_reach_their_bases():
    def work(cache, position, new):
        cache[1:, :2].index_copy_(0, position, new)
        cache.t()[3] += 1
        position += 1

    on_host = [torch.zeros(5, 4), torch.tensor([0]), torch.ones(1, 2)]
    on_device = [each.to("tpu") for each in on_host]
    graph, _ = captured(lambda: work(*on_device))
    for _ in range(3):
        work(*on_host)
        graph.replay()
        on_host[2].mul_(3), on_device[2].mul_(3)
    assert_same(on_device, on_host)


def test_a_clone_of_a_result_outlasts_the_next_replay_and_an_input_may_be_dropped():
    x, weight = torch.ones(3, device="tpu"), torch.full((3,), 2.0, device="tpu")
    graph, result = captured(lambda weight=weight: x * weight)
    del weight
    gc.collect()
    graph.replay()
    first = result.clone()
    x.fill_(4)
    graph.replay()
    assert (first.tolist(), result.tolist()) == ([2] * 3, [8] * 3)


def test_replays_hold_no_more_memory_and_reset_gives_it_back():
    gc.collect()
    torch.tpu.synchronize()
    before = torch.tpu.memory_allocated()
    x = torch.ones(256, 256, device="tpu")
    graph, (kept, dropped) = captured(lambda x=x: (x.add_(1) * 2, x * 3))
    del dropped
    graph.instantiate()
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    with counted() as growth:
        for _ in range(5):
            graph.replay()
    assert growth["programs"] == 0
    assert torch.tpu.max_memory_allocated() - before == 2 * x.nbytes
    del x, kept
    graph.reset()
    assert torch.tpu.memory_allocated() == before


def test_each_replay_copies_pinned_memory_again():
    pinned = torch.zeros(4).pin_memory()

    def work():
        total = pinned.to("tpu", non_blocking=True) + torch.tensor([1.0] * 4, device="tpu")
        return total.to("cpu", non_blocking=True)

    graph, result = captured(work)
    for value in (3, 7):
        pinned.fill_(value)
        graph.replay()
        torch.tpu.synchronize()
        assert result.tolist() == [value + 1] * 4


@pytest.mark.parametrize(
    "read",
    [
        lambda x, y: y.sum().item(),
        lambda x, y: x.cpu(),
        lambda x, y: str(y),
        lambda x, y: y[y > 0],
        lambda x, y: torch.tpu.synchronize(),
    ],
)
def test_a_host_read_names_its_line_and_loses_nothing(read):
    x, graph = torch.ones(3, device="tpu"), torch.tpu.TPUGraph()
    line = rf"test_graphs.py:{read.__code__.co_firstlineno}\b.*being captured"
    graph.capture_begin()
    with pytest.raises(RuntimeError, match=line):
        read(torch.ones(3, device="tpu"), x.mul_(2) + 1)
    graph.capture_end()
    with pytest.raises(RuntimeError, match="capture failed"):
        graph.replay()
    assert (x + 1).tolist() == [2] * 3
    graph.reset()
    with torch.tpu.graph(graph):
        x.mul_(2)
    graph.replay()
    assert x.tolist() == [2] * 3


def test_hooks_follow_captures_and_replays():
    graph, x, seen = torch.tpu.TPUGraph(), torch.zeros(2).to("tpu"), []
    events = ["capture_start", "capture_end", "replay_start", "replay_end"]
    with contextlib.ExitStack() as handles:
        for event in events:
            register_for_all = getattr(torch.tpu.graphs, f"register_graph_{event}_hook")
            handles.enter_context(register_for_all(lambda given, event=event: seen.append((event, given))))
            handles.enter_context(getattr(graph, f"register_{event}_hook")(seen.append))
        with torch.tpu.graph(graph):
            x += 1
        graph.replay()
    graph.replay()
    assert seen == [each for event in events for each in ((event, graph), graph)]
    assert x.tolist() == [2, 2]

    failing = torch.tpu.TPUGraph()
    failing.register_capture_start_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), torch.tpu.graph(failing):
        pass
    assert not torch.tpu.is_current_stream_capturing()


def test_misuse_is_refused():
    graph, x = torch.tpu.TPUGraph(), torch.ones(2, device="tpu", requires_grad=True)
    with pytest.raises(RuntimeError, match="has not been captured"):
        graph.replay()
    with pytest.raises(RuntimeError, match="must follow capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match="within another"), torch.tpu.graph(graph):
        torch.tpu.TPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="seed has changed"), torch.tpu.graph(graph):
        torch.manual_seed(torch.tpu.initial_seed() + 1), torch.rand(2, device="tpu")
    x.grad = torch.ones_like(x)
    with pytest.raises(RuntimeError, match="capturable=True"), torch.tpu.graph(graph):
        torch.optim.Adam([x]).step()
    optimizer = torch.optim.SGD([x], momentum=0.9)
    with pytest.raises(RuntimeError, match="take one step before"), torch.tpu.graph(graph):
        optimizer.step()
    assert not optimizer.state
    with torch.tpu.graph(graph):
        pass
    graph.replay()
    with pytest.raises(RuntimeError, match="captured already"):
        graph.capture_begin()


def test_autocasts_cache_crosses_neither_end_of_a_capture():
    layer, x = nn.Linear(4, 4).to("tpu"), torch.ones(1, 4, device="tpu")
    with torch.autocast("tpu"):
        before = layer(x)
        graph, result = captured(lambda: layer(x))
        assert_same(layer(x), before)
    layer.weight.data.zero_()
    graph.replay()
    assert_same(result[0], layer.bias.bfloat16())


def test_other_threads_go_on_during_a_capture():
    x, results = torch.ones(2, device="tpu"), []

    def work():
        thread = threading.Thread(target=lambda: results.append((torch.ones(2, device="tpu") * 3).tolist()))
        x.add_(1)
        thread.start()
        thread.join()

    captured(work)[0].replay()
    assert (results, x.tolist()) == ([[3, 3]], [2, 2])


def test_a_bad_index_is_raised_after_a_replay():
    table, index = torch.arange(4, device="tpu"), torch.tensor([1], device="tpu")
    graph, result = captured(lambda: table[index])
    index.fill_(9)
    graph.replay()
    with pytest.raises(IndexError):
        result.item()
    index.fill_(2)
    graph.replay()
    assert result.item() == 2


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.Tanh())

    def forward(self, x):
        return {"y": checkpoint(self.inner, x, use_reentrant=False), "best": x.argmax(1)}


def test_graphed_callables_train_as_the_modules_do():
    def train(first, second):
        torch.manual_seed(2)
        optimizer, losses = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1), []
        for batch in batches(3):
            optimizer.zero_grad()
            losses.append(second(first(batch.to("tpu"))["y"]).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, first.state_dict(), second.eval()(batch.to("tpu"))

    modules = (Checkpointed().to("tpu"), make_model().to("tpu"))
    plain, sample = copy.deepcopy(modules), torch.ones(8, 64, device="tpu")
    graphed = torch.tpu.make_graphed_callables(modules, ((sample,), (sample.clone().requires_grad_(),)))
    graphed[1].load_state_dict(plain[1].state_dict())
    assert_same(train(*graphed), train(*plain), rtol=1e-4, atol=1e-5)


def test_a_copy_of_a_graphed_module_uses_its_own_weights():
    x = torch.ones(1, 2, device="tpu")
    other = copy.deepcopy(torch.tpu.make_graphed_callables(nn.Linear(2, 2).to("tpu"), (x,)))
    nn.init.zeros_(other.weight)
    assert_same(other(x)[0], other.bias)


def test_a_graphed_callable_refuses_what_would_be_wrong():
    x = torch.ones(3, device="tpu", requires_grad=True)
    with pytest.raises(ValueError, match="global, thread_local or relaxed"):
        torch.tpu.make_graphed_callables(torch.neg, (x,), capture_error_mode="lax")
    square = torch.tpu.make_graphed_callables(lambda x: x * x, (x,))
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        square(x[:1])
    first, second = square(x * 2), square(x * 3)
    assert (first.tolist(), second.tolist()) == ([4] * 3, [9] * 3)
    with pytest.raises(RuntimeError, match="latest call"):
        first.sum().backward()
    second.sum().backward()
    assert x.grad.tolist() == [18] * 3
