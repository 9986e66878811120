"""Graphs, under the names of `torch.cuda.graphs`."""

from systolic.tpu._graph_hooks import (
    register_graph_capture_end_hook,
    register_graph_capture_start_hook,
    register_graph_replay_end_hook,
    register_graph_replay_start_hook,
)
from systolic.tpu._graphed_callables import make_graphed_callables
from systolic.tpu._graphs import TPUGraph, graph, graph_pool_handle, is_current_stream_capturing

__all__ = [
    "CUDAGraph",
    "TPUGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "register_graph_capture_end_hook",
    "register_graph_capture_start_hook",
    "register_graph_replay_end_hook",
    "register_graph_replay_start_hook",
]

CUDAGraph = TPUGraph
