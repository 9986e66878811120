"""Numbers the lines from which ops come, so that the compiler's costs can be traced back to them."""

import re
import sys
from typing import NamedTuple

import torch

from systolic._base.dynamo import hide_from_dynamo
from systolic._diagnostics import source_line


class Site(NamedTuple):
    """An op of the backward pass has the line of the op whose gradient it computes."""

    line: str
    is_backward: bool = False

    def __str__(self) -> str:
        return re.sub(r"^.*/(site|dist)-packages/", "", self.line) + (", backward" if self.is_backward else "")


# Numbers are never reused, since a compiled graph keeps its recordings.
_sites = [Site("<unknown>")]
_numbers: dict[Site, int] = {}
_lines_by_autograd_node: dict[int, str] = {}


@hide_from_dynamo
def current() -> int:
    """The shim calls this for each op."""
    node = torch._C._current_autograd_node()
    line = _compiled_line()
    if node is not None:
        line = line or _lines_by_autograd_node.get(node._sequence_nr())
    line = line or str(source_line.current())
    if node is None:
        # Autograd has made this op's node by the time that it reaches us.
        _lines_by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, line)
    site = Site(line, node is not None)
    if site not in _numbers:
        _sites.append(site)
        _numbers[site] = len(_sites) - 1
    return _numbers[site]


def numbered(number: int) -> Site:
    """The site that `current` gave this number; 0 is an unknown one."""
    return _sites[number]


def forget_autograd_nodes() -> None:
    """For the end of a recording."""
    _lines_by_autograd_node.clear()


def _compiled_line() -> str | None:
    """The line behind the step of a compiled graph that is being recorded, if one is."""
    step, frame = None, sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("systolic._compile."):
            names = frame.f_locals
            step = step or (names.get("step") if frame.f_code.co_name == "run_steps" else None)
            settings = getattr(names.get("self"), "_settings", None)
            if step and settings and step.origin is not None:
                return str(source_line.in_stack_trace(settings.stack_traces[step.origin]))
        frame = frame.f_back
    return None
