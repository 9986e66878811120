"""Users' names for parts of a program. An op takes one from its thread, or in a traced graph from its node."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from systolic._base.dynamo import assume_constant_result

_KEY = "tpu_named_scope"
OFFLOADS = "tpu_offloads"
"""The annotation that says whether a node was traced on a stream that is pinned to the SparseCores."""


@contextlib.contextmanager
def annotated(name: str) -> Iterator[None]:
    """Labels the nodes that are traced within the block. Dynamo can follow it."""
    # Other tracers copy annotations to their nodes only when asked.
    copying = (
        contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else torch.fx.traceback.preserve_node_meta()
    )
    with torch.fx.traceback.annotate({_KEY: _within_traced(name)}), copying:
        yield


@assume_constant_result
def _within_traced(name: str) -> str:
    outer = torch.fx.traceback.get_current_meta().get("custom", {}).get(_KEY)
    return f"{outer}/{name}" if outer else name


def of_node(node: Any) -> str | None:
    """Of an FX node."""
    label: str | None = node.meta.get("custom", {}).get(_KEY)
    return label


def offloads(node: Any) -> bool | None:
    """None for an FX node that was traced on its caller's stream."""
    answer: bool | None = node.meta.get("custom", {}).get(OFFLOADS)
    return answer
