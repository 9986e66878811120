"""Training loops of small random networks, whose steps become one launch and whose weights change their layout."""

import copy

import torch
from torch import nn

from tests.fuzz.choices import GRAIN
from tests.fuzz.comparison import expect
from tests.fuzz.training import OPTIMIZERS

# Only weights of this width are worth another layout.
WIDTH, CHANNELS, STEP_COUNT = 128, 48, 5
WAYS = ["DEFER_AND_FUSE"] * 4 + ["DEFER_NEVER", "replayed", "replayed", "reduce-overhead"]


class Network(nn.Module):
    def __init__(self, choices):
        super().__init__()
        self.convolution = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) if choices.one_in(3) else None
        self.norm = nn.BatchNorm2d(CHANNELS) if choices.one_in(2) else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(choices.randint(1, 3)))
        self.is_tied, self.is_residual = choices.one_in(4), choices.one_in(2)
        self.layers[0].requires_grad_(len(self.layers) == 1 or not choices.one_in(4))

    def forward(self, x, tokens):
        if self.convolution:
            image = x.view(-1, CHANNELS, 2, 4)
            x = (self.norm(self.convolution(image)).tanh() + image).reshape(x.shape)
        for layer in self.layers:
            x = layer(x).tanh() + (x if self.is_residual else 0)
        return (x * self.layers[-1].weight[tokens] if self.is_tied else x).square().mean()


def interlude(kind, model, optimizer, loss):
    """What a program may do between two steps. Returns what it has seen."""
    weight = model.layers[-1].weight
    with torch.no_grad():
        if kind == "write":
            weight.t()[3:9].mul_(0.5)
        elif kind == "reload":
            model.load_state_dict({name: x.cpu() for name, x in model.state_dict().items()})
        elif kind == "snapshot":
            return [weight.clone(), *(x.clone() for x in optimizer.state[weight].values())]
    return [torch.tensor(loss.item())] if kind == "read" else []


def train(model, device, way, plan):
    make_optimizer, batches, accumulates, clips, interludes = plan
    model = copy.deepcopy(model).to(device)
    forward = torch.compile(model, mode=way) if way == "reduce-overhead" else model
    optimizer, seen = make_optimizer(model.parameters()), []
    if way == "replayed" and "capturable" in optimizer.defaults:
        optimizer.param_groups[0]["capturable"] = True
    x, tokens, graph = torch.empty_like(batches[0], device=device), torch.arange(6).to(device), torch.tpu.TPUGraph()

    def step():
        for part in range(1 + accumulates):
            loss = forward(x + part, tokens)
            loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for number, (batch, kind) in enumerate(zip(batches, interludes, strict=True)):
        x.copy_(batch)
        if way != "replayed" or number == 0:
            loss = step()
        else:
            if number == 1:
                with torch.tpu.graph(graph):
                    loss = step()
            graph.replay()
        seen += [loss.clone(), *interlude(kind, model, optimizer, loss)]
    return [each.cpu() for each in (*seen, *model.state_dict().values())]


def training_loop(run, _, choices):
    generator = torch.Generator().manual_seed(choices.below(GRAIN))
    way, make_optimizer = choices.choice(WAYS), choices.choice(OPTIMIZERS)
    options = {"fused": True} if way == "replayed" else choices.choice([{}, {}, {"foreach": False}, {"fused": True}])
    kinds = ["nothing", "nothing", "read", "read", "write", "reload", "snapshot"]
    plan = (
        lambda weights: make_optimizer(weights, lr=0.05, **options),
        [torch.randn(6, WIDTH, generator=generator) for _ in range(STEP_COUNT)],
        choices.one_in(4),
        choices.one_in(3),
        [kinds[place] for place in torch.randint(len(kinds), (STEP_COUNT,), generator=generator)],
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(generator.initial_seed())
        model = Network(choices)
    expected = train(model, "cpu", None, plan)
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.__members__.get(way, torch.tpu.eager_mode)):
        actual = train(model, "tpu", way, plan)
    if way == "reduce-overhead":
        torch._dynamo.reset_code(Network.forward.__code__)
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        expect(torch.allclose(got, wanted, 1e-3, 1e-5), "values", f"result {place} of a loop, {way}, differs")
    run.counts["loops"] += 1


LINES = {"training_loop": training_loop}
