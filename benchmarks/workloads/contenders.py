"""One step of a workload in PyTorch, wherever it runs."""

import functools
from collections.abc import Callable

import torch

from benchmarks.places import CPU, PLACES, Place
from benchmarks.workloads import torch_models

Step = Callable[[], list[float]]


def torch_step(
    place: Place, workload: torch_models.Workload, before_waiting: Callable[[], None] = lambda: None
) -> Step:
    """It returns its result, and has then finished."""
    model, inputs = workload.model.to(place.device), [each.to(place.device) for each in workload.inputs]
    compile_ = functools.partial(torch.compile, mode=place.compile_mode)
    forward = compile_(model, fullgraph=True, dynamic=False) if place.compiles else model
    optimizer = workload.optimizer and workload.make_optimizer(model, capturable=place.replays)
    update = optimizer and (compile_(optimizer.step) if place.compiles else optimizer.step)

    def work() -> torch.Tensor:
        result = forward(*inputs)
        if optimizer:
            result.backward()
            update()
            optimizer.zero_grad()
        return result.detach()

    issue = _replayed(work, place) if place.replays else work
    # Reading the result waits for its launch, but the update may be another, and PyTorch/XLA would leave a cache's
    # update pending.
    waits = (optimizer and not place.replays) or place.device == "xla"

    def step() -> list[float]:
        result = issue()
        before_waiting()
        if waits:
            place.wait()
        return result.cpu().flatten().tolist()

    return step


def _replayed(work: Callable[[], torch.Tensor], place: Place) -> Callable[[], torch.Tensor]:
    """The first step runs as it is, which makes the optimizer's state. The second is captured."""
    module = torch.get_device_module(place.device)
    graph, results = module.CUDAGraph(), []

    def issue() -> torch.Tensor:
        if not results:
            results.append(work())
            return results[0]
        if len(results) == 1:
            with module.graph(graph):
                results.append(work())
        graph.replay()
        return results[1]

    return issue


def repeated(step: Step, place: Place = PLACES[CPU]) -> Callable[[int], list[float]]:
    """Takes so many steps, and returns the last one's result."""

    def steps(count: int = 1) -> list[float]:
        with place.in_mode():
            return [step() for _ in range(count)][-1]

    return steps


def repeated_torch_step(place: Place, name: str) -> Callable[[int], list[float]]:
    return repeated(torch_step(place, torch_models.build(name)), place)


def offline_report(name: str, target: str) -> "torch.tpu.offline.Report":
    """Of one step of the large workload, as one program."""
    workload = torch_models.build(name, is_large=True, has_data=False)
    model = workload.model
    optimizer = workload.optimizer and workload.make_optimizer(model)

    def step(*inputs: torch.Tensor) -> torch.Tensor:
        result = model(*inputs)
        if optimizer:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        return result.detach()

    return torch.tpu.offline.compile(step, workload.inputs, target)
