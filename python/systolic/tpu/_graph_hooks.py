"""Functions that are called with a graph as it is captured or replayed, as from PyTorch 2.14 on CUDA."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle

Hook = Callable[[Any], None]


class Hooks:
    """The hooks of one graph, or those of all graphs, by event."""

    def __init__(self) -> None:
        # A handle refers to its dictionary weakly, which a plain dict does not allow.
        self._hooks: defaultdict[str, OrderedDict[int, Hook]] = defaultdict(OrderedDict)

    def add(self, event: str, hook: Hook) -> RemovableHandle:
        handle = RemovableHandle(self._hooks[event])
        self._hooks[event][handle.id] = hook
        return handle

    def run(self, event: str, graph: object) -> None:
        if hooks := self._hooks.get(event):
            # A hook may remove itself.
            for hook in list(hooks.values()):
                hook(graph)


OF_ALL_GRAPHS = Hooks()


def register_graph_capture_start_hook(fn: Hook) -> RemovableHandle:
    """`fn` is called with each `TPUGraph` once its capture has begun, so its ops are captured."""
    return OF_ALL_GRAPHS.add("capture_start", fn)


def register_graph_capture_end_hook(fn: Hook) -> RemovableHandle:
    """`fn` is called with each `TPUGraph` after its capture."""
    return OF_ALL_GRAPHS.add("capture_end", fn)


def register_graph_replay_start_hook(fn: Hook) -> RemovableHandle:
    """`fn` is called with each `TPUGraph` before every replay."""
    return OF_ALL_GRAPHS.add("replay_start", fn)


def register_graph_replay_end_hook(fn: Hook) -> RemovableHandle:
    """`fn` is called with each `TPUGraph` once a replay has been launched, or has raised."""
    return OF_ALL_GRAPHS.add("replay_end", fn)
